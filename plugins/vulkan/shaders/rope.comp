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

void each(uvec4 index) {
    uint i = index.w;
    uvec3 first = uvec3(index.yz, ADJACENT ? 2 * i : i);
    uvec3 second = uvec3(index.yz, ADJACENT && i < pairs ? 2 * i + 1 : i + pairs);
    if (i >= pairs) {
        AT(result, second) = AT(x, second);
        return;
    }
    float a = AT(x, first), b = AT(x, second), c = AT(cosines, index.yw), s = AT(sines, index.yw);
    AT(result, first) = a * c - b * s;
    AT(result, second) = a * s + b * c;
}
