// Reads the int8 activations that quantizing.glsl writes, from the arguments
// `Tensor int8_codes, int8_factors`.
INPUT(8, uvec4, int8_codes);
INPUT(9, uvec2, int8_factors);

// 16 activations. Element i is `scale` times signed byte i, and each 32 have one scale.
struct Int8Strip {
    uvec4 codes;
    float scale;
    int sum; // Of its codes.
};

// Where a row's codes and its factors start, counted in strips.
uvec2 int8_row(uvec3 index) {
    return uvec2(byte_at(int8_codes, uvec4(index, 0)) / 16,
                 byte_at(int8_factors, uvec4(index, 0)) / 8);
}

Int8Strip load_int8(uvec2 row, uint n) {
    uvec2 factors = int8_factors_data[row.y + n];
    return Int8Strip(int8_codes_data[row.x + n], uintBitsToFloat(factors.x), int(factors.y));
}
