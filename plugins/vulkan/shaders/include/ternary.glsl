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
Strip unpack_tq1_0(Row row, uint at, uint s) {
    bvec4 last = bvec4(s == 15);
    uvec4 bytes = quad_from(row, at + (s < 10 ? s % 2 * 16 : s < 15 ? 32 : 36));
    uint digit = s < 10 ? s / 2 : s - 10;
    uvec3 factors = mix(uvec3(1), uvec3(3, 9, 81), bvec3(digit & uvec3(1, 2, 4)));
    uvec4 powers = mix(uvec4(factors.x * factors.y * factors.z), uvec4(1, 3, 9, 27), last);
    uvec4 digits = ternary_digits(mix(bytes, bytes.wwww, last), powers);
    return Strip(digits, f16_from(row, at + 52), 0);
}

// codes: 64, d: 2
Strip unpack_tq2_0(Row row, uint at, uint s) {
    return Strip(two_bit_codes(row, at, digits_of(s)), f16_from(row, at + 64), 0);
}
