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

void each(uvec4 index) {
    float top = LOWEST, total = 0, mixed = 0;
    for (uint s = 0; s < splits; s++) top = max(top, AT(partials, uvec4(index.yz, s, shape.w)));
    for (uint s = 0; s < splits; s++) {
        precise float below = AT(partials, uvec4(index.yz, s, shape.w)) - top;
        float decay = exp(below);
        total += decay * AT(partials, uvec4(index.yz, s, shape.w + 1));
        mixed += decay * AT(partials, uvec4(index.yz, s, index.w));
    }
    // The largest power is 1, so only a query that sees nothing has a total below a half.
    AT(result, index) = mixed / max(total, 0.5);
}
