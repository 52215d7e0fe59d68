// result = KIND(x)
#version 460
#include "kernel.glsl"

CONSTANT(1) uint KIND = 0;

ARGUMENTS {
    Tensor x, result;
    uvec4 shape;
};
INPUT(1, float, x);
OUTPUT(2, float, result);

#include "each.glsl"
#include "functions.glsl"

void each(uvec4 index) { AT(result, index) = apply(KIND, AT(x, index)); }
