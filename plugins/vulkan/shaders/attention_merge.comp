// Joins the splits of attention, each of which has a softmax of its own.
#version 460
#include "kernel.glsl"

ARGUMENTS {
    Tensor partials, result;
    uvec4 shape; // [1, tokens, heads, value width]
    uint splits;
};
INPUT(1, float, partials);
OUTPUT(2, float, result);

#include "each.glsl"
#include "powers.glsl"

void each(uvec4 index) {
    float top = LOWEST, total = 0, mixed = 0;
    for (uint s = 0; s < splits; s++) top = max(top, AT(partials, uvec4(index.yz, s, shape.w)));
    for (uint s = 0; s < splits; s++) {
        float decay = power(AT(partials, uvec4(index.yz, s, shape.w)), top);
        total += decay * AT(partials, uvec4(index.yz, s, shape.w + 1));
        mixed += decay * AT(partials, uvec4(index.yz, s, index.w));
    }
    AT(result, index) = share_of(mixed, total);
}
