// Joins the splits of attention, each of which has a softmax of its own, and adds any sinks.
#version 460
#include "kernel.glsl"

CONSTANT(1) bool HAS_SINKS = false;

ARGUMENTS {
    Tensor partials, sinks, result;
    uvec4 shape; // [1, tokens, heads, value width]
    uint splits;
};
INPUT(1, float, partials);
INPUT(2, float, sinks);
OUTPUT(3, float, result);

#include "each.glsl"
#include "powers.glsl"

void each(uvec4 index) {
    float sink = HAS_SINKS ? AT(sinks, index.z) : LOWEST, top = sink, total = 0, mixed = 0;
    for (uint s = 0; s < splits; s++) top = max(top, AT(partials, uvec4(index.yz, s, shape.w)));
    for (uint s = 0; s < splits; s++) {
        float decay = power(AT(partials, uvec4(index.yz, s, shape.w)), top);
        total += decay * AT(partials, uvec4(index.yz, s, shape.w + 1));
        mixed += decay * AT(partials, uvec4(index.yz, s, index.w));
    }
    if (HAS_SINKS) total += power(sink, top);
    AT(result, index) = share_of(mixed, total);
}
