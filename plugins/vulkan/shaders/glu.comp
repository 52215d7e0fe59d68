// result = KIND(gate) * up
#version 460
#include "kernel.glsl"

CONSTANT(1) uint KIND = 0;

ARGUMENTS {
    Tensor gate, up, result;
    uvec4 shape;
};
INPUT(1, float, gate);
INPUT(2, float, up);
OUTPUT(3, float, result);

#include "each.glsl"
#include "functions.glsl"

void each(uvec4 index) { AT(result, index) = apply(KIND, AT(gate, index)) * AT(up, index); }
