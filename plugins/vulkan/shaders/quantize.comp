// Rounds the activations of a matmul to int8, where the kernel that made them did not.
#version 460
#include "kernel.glsl"

ARGUMENTS {
    Tensor x, int8_codes, int8_factors;
    uvec4 shape;
};
INPUT(1, float, x);

#include "each_value.glsl"

float each(uvec4 index) { return AT(x, index); }
