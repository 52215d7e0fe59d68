// Joins the splits of attention, each of which has a softmax of its own, and adds any sinks.
#version 460
#include "kernel.glsl"

CONSTANT(1) bool HAS_SINKS = false;

ARGUMENTS {
    Tensor mixes, softmaxes, used_splits; // As in attending.glsl.
    Tensor sinks, result, int8_codes, int8_factors;
    uvec4 shape; // [1, tokens, heads, value width]
    uint part_width;
};
INPUT(1, float, mixes);
INPUT(2, float, softmaxes);
INPUT(3, uint, used_splits);
INPUT(4, float, sinks);
OUTPUT(5, float, result);

#include "each_value.glsl"
#include "powers.glsl"

const uint BATCH = 8; // The splits that a thread loads at once, so that it waits once for them all.

float merged(uvec4 index) {
    uint used = AT(used_splits, index.y), part = index.w / part_width;
    float top = HAS_SINKS ? max(AT(sinks, index.z), LOWEST) : LOWEST;
    vec2 sums = vec2(0, HAS_SINKS ? power(AT(sinks, index.z), top) : 0); // The mix and the total.
    for (uint first = 0; first < used; first += BATCH) {
        vec3 splits[BATCH];
        float earlier_top = top;
        UNROLL for (uint i = 0; i < BATCH; i++) {
            uvec3 split = uvec3(index.yz, min(first + i, used - 1));
            splits[i] =
                vec3(AT(mixes, uvec4(split, index.w)), AT(softmaxes, uvec4(split, 2 * part + 1)),
                     AT(softmaxes, uvec4(split, 2 * part)));
            top = max(top, splits[i].z);
        }
        sums *= power(earlier_top, top);
        UNROLL for (uint i = 0; i < BATCH; i++) {
            if (first + i < used) sums += power(splits[i].z, top) * splits[i].xy;
        }
    }
    return share_of(sums.x, sums.y);
}

float each(uvec4 index) { return AT(result, index) = merged(index); }
