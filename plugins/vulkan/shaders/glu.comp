// result = KIND(gate) * up
#version 460
#include "kernel.glsl"

CONSTANT(1) uint KIND = 0;

ARGUMENTS {
    Tensor gate, up, result, int8_codes, int8_factors;
    uvec4 shape;
};
INPUT(1, float, gate);
INPUT(2, float, up);
OUTPUT(3, float, result);

#include "each_value.glsl"
#include "functions.glsl"

float each(uvec4 index) { return AT(result, index) = apply(KIND, AT(gate, index)) * AT(up, index); }
