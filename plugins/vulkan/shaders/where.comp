// result = condition ? a : b, bit for bit
#version 460
#include "kernel.glsl"

ARGUMENTS {
    Tensor condition, a, b, result;
    uvec4 shape;
};
INPUT(1, uint, condition);
INPUT(2, uint, a);
INPUT(3, uint, b);
OUTPUT(4, uint, result);

#include "each.glsl"

void each(uvec4 index) {
    AT(result, index) = AT(condition, index) != 0 ? AT(a, index) : AT(b, index);
}
