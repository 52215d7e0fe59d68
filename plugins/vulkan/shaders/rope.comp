// Turns pairs within each head. A thread takes one pair, or copies one element past them.
#version 460
#include "kernel.glsl"

CONSTANT(1) bool ADJACENT = false;

ARGUMENTS {
    Tensor x, cosines, sines, result;
    uvec4 shape; // [1, tokens, heads, width - pairs]
    uint pairs;
};
INPUT(1, float, x);
INPUT(2, float, cosines);
INPUT(3, float, sines);
OUTPUT(4, float, result);

#include "each.glsl"
#include "rotation.glsl"

void each(uvec4 index) {
    if (index.w >= pairs) {
        uvec3 past = uvec3(index.yz, index.w + pairs);
        AT(result, past) = AT(x, past);
        return;
    }
    uvec2 at = pair_of(ADJACENT, index.w, pairs);
    uvec3 first = uvec3(index.yz, at.x), second = uvec3(index.yz, at.y);
    vec2 pair = vec2(AT(x, first), AT(x, second));
    pair = rotate(pair, AT(cosines, index.yw), AT(sines, index.yw));
    AT(result, first) = pair.x;
    AT(result, second) = pair.y;
}
