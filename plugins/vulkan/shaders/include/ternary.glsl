// The routines of blocks.glsl for TQ1_0 and TQ2_0, whose codes 0, 1 and 2 stand for -1, 0 and 1.

// Each byte is a fraction of 256. This gives its first digit in base 3 once it is multiplied by its
// word's power, which drops the digits before. Bytes go two at a time, with room for the products.
uvec4 ternary_digits(uvec4 bytes, uvec4 powers) {
    const uint SPACED = 0x00FF00FFu;
    uvec4 even = ((bytes & SPACED) * powers & SPACED) * 3;
    uvec4 odd = ((bytes >> 8 & SPACED) * powers & SPACED) * 3;
    return (even >> 8 & SPACED) | (odd & ~SPACED);
}

// runs of codes: 32, 16 and 4, d: 2. A run's first digits come first. Its bytes have five, but the
// last run's have four, and so make the last strip.
Strip unpack_tq1_0(Row row, Block at, uvec4 s) {
    uint n = number_of(s), digit = n < 10 ? n / 2 : n - 10;
    bvec4 last = bvec4(n == 15);
    uvec4 bytes = mix(body_quad(row, at.body + (n < 10 ? 16 * s.x : 32)),
                      uvec4(word_from(row, at.rest, false)), last);
    uvec3 factors = mix(uvec3(1), uvec3(3, 9, 81), bvec3(digit & uvec3(1, 2, 4)));
    uvec4 powers = mix(uvec4(factors.x * factors.y * factors.z), uvec4(1, 3, 9, 27), last);
    return Strip(ternary_digits(bytes, powers), f16_from(row, at.rest + 4), 0);
}

// codes: 64, d: 2
Strip unpack_tq2_0(Row row, Block at, uvec4 s) {
    return Strip(two_bit_codes(row, at.body, s), f16_from(row, at.rest), 0);
}
