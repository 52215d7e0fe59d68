// result = source, from any type to a plain one
#version 460
#include "kernel.glsl"

#extension GL_EXT_shader_16bit_storage : require

CONSTANT(1) uint FROM = 0;
CONSTANT(2) uint TO = 0;

ARGUMENTS {
    Tensor source, result;
    uvec4 shape;
};
OUTPUT(2, uint, result);
layout(binding = 2) buffer ResultShorts { uint16_t result_shorts[]; };

#include "bound_rows.glsl"
#include "each.glsl"
#include "formats.glsl"

void each(uvec4 index) {
    uint bits = load_bits(FROM, source_row(index.xyz), index.w);
    if (is_16_bit(TO)) {
        result_shorts[byte_at(result, index) / 2] = uint16_t(to_16_bit(TO, bits));
    } else {
        AT(result, index) =
            FROM == OD_i32 && TO == OD_f32 ? floatBitsToUint(from_i32(int(bits))) : bits;
    }
}
