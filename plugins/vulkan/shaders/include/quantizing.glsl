// Writes a kernel's results as int8 too, if QUANTIZES, for the matmuls that follow it. They go to
// the dense arguments `Tensor int8_codes, int8_factors`: a byte for each value, and for each 16 of
// them an f32 scale and the i32 sum of their codes. Each 32 have one scale.
#extension GL_EXT_shader_16bit_storage : require

CONSTANT(102) bool QUANTIZES = false;

OUTPUT(8, uint, int8_codes);
layout(binding = 8) buffer Int8Pairs { uint16_t int8_pairs[]; };
OUTPUT(9, uvec2, int8_factors);

// Every thread gives `count` values, 1 or 4, and zeros after them. They start at value `at` of all
// the results, and each team of threads has an aligned 32. Only a team that is `real` stores them.
void store_int8(const uint count, vec4 values, uint at, bool real) {
    const float INT8_MAX = 127;
    const float SMALLEST_SCALE = 1.1754944e-38; // Below it the inverse is not finite.
    vec2 tops = max(abs(values.xy), abs(values.zw));
    float scale = team_max(max(tops.x, tops.y), 32 / count) / INT8_MAX;
    vec4 codes = roundEven(values * (scale < SMALLEST_SCALE ? 0 : 1 / scale));
    float sum = team_sum(codes.x + codes.y + codes.z + codes.w, 16 / count);

    uvec4 bytes = (uvec4(ivec4(codes)) & 0xFF) << uvec4(0, 8, 16, 24);
    uint byte = int8_codes.offset + at;
    if (count == 1) { // A store of one byte would need another feature.
        uint pair = uint(team_sum(float(bytes.x << at % 2 * 8), 2));
        if (real && at % 2 == 0) int8_pairs[byte / 2] = uint16_t(pair);
    } else if (real) {
        int8_codes_data[byte / 4] = bytes.x | bytes.y | bytes.z | bytes.w;
    }
    if (real && at % 16 == 0) {
        uvec2 factors = uvec2(floatBitsToUint(scale), int(sum));
        int8_factors_data[int8_factors.offset / 8 + at / 16] = factors;
    }
}
