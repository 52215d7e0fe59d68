// The routines of blocks.glsl for IQ1, IQ2 and IQ3, whose values are entries of a grid.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require

// What grids.py uploads. A driver may copy a constant array to each thread's private memory.
layout(buffer_reference, buffer_reference_align = 8) readonly restrict buffer Grids {
    // A byte for each level.
    uvec2 iq2_xxs[256], iq2_xs[512], iq2_s[1024];
    uint iq3_xxs[256], iq3_s[512];
    // A nibble for each level plus 1, the first four in the low ones. Bytes would fill a cache.
    uint iq1[2048];
};
#define GRIDS Grids(grids_address)

// Four bytes from an even one.
uint word_from(Row row, uint byte) {
    return short_from(row, byte) | short_from(row, byte + 2) << 16;
}

uint nibble_from(Row row, uint at, uint n) { return field(byte_from(row, at + n / 2), n % 2, 4); }

// Each of these types scales by an odd multiple of its factor.
Strip odd_scaled(uvec4 codes, float factor, uint scale) {
    return Strip(codes, factor * (2 * scale + 1), 0);
}

// Negates byte i if bit i of `signs` is set. No level is 0, so no carry crosses a byte.
uvec4 negated(uvec4 codes, uint signs) {
    const uint SPREAD = 1 | 1 << 7 | 1 << 14 | 1 << 21;
    uvec4 ones = (((uvec4(signs) >> uvec4(0, 4, 8, 12)) & 0xF) * SPREAD) & EACH_BYTE;
    return (codes ^ (ones << 8) - ones) + ones;
}

// The signs of two runs of eight, from seven bits for each. An even number in a run are negative.
uint even_signs(uvec2 sevens) {
    uvec2 eights = sevens | (uvec2(bitCount(sevens)) & 1) << 7;
    return eights.x | eights.y << 8;
}

// A word holds seven signs for each eight of 32 values, below their scale.
Strip signed_and_scaled(uvec4 codes, uint word, uint s, float factor) {
    uvec2 sevens = (uvec2(word >> s % 2 * 14) >> uvec2(0, 7)) & 0x7F;
    return odd_scaled(negated(codes, even_signs(sevens)), factor, word >> 28);
}

// Two indices, from their low bytes and their high bits.
uvec2 two_indices(uint low, uvec2 high) { return uvec2(low & 0xFF, low >> 8) | high << 8; }

// Values in eighths. Each is a level of the grid plus an eighth, or minus one if `lowered`.
uvec4 iq1_eighths(uvec2 indices, bvec2 lowered) {
    uvec2 entries = uvec2(GRIDS.iq1[indices.x], GRIDS.iq1[indices.y]);
    uvec2 least = mix(uvec2((128 - 7) * EACH_BYTE), uvec2((128 - 9) * EACH_BYTE), lowered);
    uvec4 codes = (entries.xxyy >> uvec4(0, 4, 0, 4)) & 3 * EACH_BYTE;
    return (codes << 3) + least.xxyy ^ TOP_BITS;
}

// d: 2, indices' low bits: 32, then for each 32 values two bytes: three high bits of each of four
// indices, three of scale, and one that lowers
Strip unpack_iq1_s(Row row, uint at, uint s) {
    uint rest = short_from(row, at + 34 + s / 2 * 2);
    uvec2 high = (uvec2(rest >> s % 2 * 6) >> uvec2(0, 3)) & 7;
    uvec2 indices = two_indices(short_from(row, at + 2 + 2 * s), high);
    return odd_scaled(iq1_eighths(indices, bvec2(rest >> 15)), f16_from(row, at) * 0.125,
                      field(rest, 4, 3));
}

// indices' low bits: 32, a nibble for each of three high bits and one that lowers: 16, then four
// times two bytes: four scales of three bits, and a quarter of d
Strip unpack_iq1_m(Row row, uint at, uint s) {
    uvec2 high = uvec2(byte_from(row, at + 32 + s)) >> uvec2(0, 4);
    uvec2 indices = two_indices(short_from(row, at + 2 * s), high & 7);
    uvec2 tail = uvec2(word_at(row, at + 48), word_at(row, at + 52));
    uvec2 d = (tail >> 12 & 0xF) | tail >> 28 << 4;
    uint scale = field(field(s < 8 ? tail.x : tail.y, s / 4 % 2, 16), s % 4, 3);
    return odd_scaled(iq1_eighths(indices, bvec2(high & 8)), from_f16(d.x | d.y << 8) * 0.125,
                      scale);
}

// d: 2, then for each 32 values, indices: 4, signs and scale: 4
Strip unpack_iq2_xxs(Row row, uint at, uint s) {
    uint run = at + 2 + s / 2 * 8, indices = short_from(row, run + s % 2 * 2);
    uvec4 codes = uvec4(GRIDS.iq2_xxs[indices & 0xFF], GRIDS.iq2_xxs[indices >> 8]);
    return signed_and_scaled(codes, word_from(row, run + 4), s, f16_from(row, at) * 0.125);
}

// d: 2, indices of nine bits below seven signs: 64, scales: 8
Strip unpack_iq2_xs(Row row, uint at, uint s) {
    uvec2 both = uvec2(short_from(row, at + 2 + 4 * s), short_from(row, at + 4 + 4 * s));
    uvec4 codes = uvec4(GRIDS.iq2_xs[both.x & 0x1FF], GRIDS.iq2_xs[both.y & 0x1FF]);
    return odd_scaled(negated(codes, even_signs(both >> 9)), f16_from(row, at) * 0.125,
                      nibble_from(row, at + 66, s));
}

// d: 2, indices' low bits: 32, signs: 32, indices' high bits: 8, scales: 8
Strip unpack_iq2_s(Row row, uint at, uint s) {
    uint high = nibble_from(row, at + 66, s);
    uvec2 indices = two_indices(short_from(row, at + 2 + 2 * s), uvec2(high & 3, high >> 2));
    uvec4 codes = uvec4(GRIDS.iq2_s[indices.x], GRIDS.iq2_s[indices.y]);
    return odd_scaled(negated(codes, short_from(row, at + 34 + 2 * s)), f16_from(row, at) * 0.125,
                      nibble_from(row, at + 74, s));
}

// d: 2, indices: 64, signs and scales: 32
Strip unpack_iq3_xxs(Row row, uint at, uint s) {
    uint indices = word_from(row, at + 2 + 4 * s);
    uvec4 codes;
    UNROLL for (uint i = 0; i < 4; i++) codes[i] = GRIDS.iq3_xxs[field(indices, i, 8)];
    return signed_and_scaled(codes, word_from(row, at + 66 + s / 2 * 4), s,
                             f16_from(row, at) * 0.25);
}

// d: 2, indices' low bits: 64, their high bits: 8, signs: 32, scales: 4
Strip unpack_iq3_s(Row row, uint at, uint s) {
    uint low = word_from(row, at + 2 + 4 * s), high = nibble_from(row, at + 66, s);
    uvec4 codes;
    UNROLL for (uint i = 0; i < 4; i++) {
        codes[i] = GRIDS.iq3_s[field(low, i, 8) | field(high, i, 1) << 8];
    }
    return odd_scaled(negated(codes, short_from(row, at + 74 + 2 * s)), f16_from(row, at),
                      nibble_from(row, at + 106, s / 2));
}
