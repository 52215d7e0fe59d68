// The routines of blocks.glsl for IQ1 to IQ4, whose values are entries of a grid.
#extension GL_EXT_shader_16bit_storage : require

// The host binds what grids.py makes to the last binding. A driver may copy a constant array to
// each thread's private memory, and an address would need 64-bit arithmetic for each entry.
INPUT(10, uint, grids);
layout(binding = 10) readonly buffer GridPairs { uvec2 grid_pairs[]; };
layout(binding = 10) readonly buffer Iq4Grid { uint16_t iq4_grid[]; }; // It comes first.

// Where each grid starts, counted in its own entries, which have a byte for each level.
const uint IQ2_XXS_GRID = 64, IQ2_XS_GRID = IQ2_XXS_GRID + 256, IQ2_S_GRID = IQ2_XS_GRID + 512;
const uint IQ3_XXS_GRID = 2 * (IQ2_S_GRID + 1024), IQ3_S_GRID = IQ3_XXS_GRID + 256;
// In bytes this would fill a 16 KiB cache, so it has a nibble for each level plus 1. The first four
// are the low nibbles.
const uint IQ1_GRID = IQ3_S_GRID + 512;

uvec4 iq2_entries(const uint grid, uvec2 indices) {
    return uvec4(grid_pairs[grid + indices.x], grid_pairs[grid + indices.y]);
}

// Which quarter of its block a strip is in, and which of the quarter's four strips it is. The
// routines load by quarters, so that the strips of one thread share their loads.
uint quarter_of(uvec4 s) { return s.z + 2 * s.w; }
uint place_of(uvec4 s) { return s.x + 2 * s.y; }

// The strip's own nibble, of the 16 at an even byte.
uint own_nibble(Row row, uint at, uvec4 s) {
    return field(short_from(row, at + 2 * quarter_of(s)), place_of(s), 4);
}

// The strip's own two bytes, of the 32 at an even byte.
uint own_short(Row row, uint at, uvec4 s, const bool aligned) {
    return field(word_from(row, at + 8 * quarter_of(s) + 4 * s.y, aligned), s.x, 16);
}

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
Strip signed_and_scaled(uvec4 codes, uint word, uvec4 s, float factor) {
    uvec2 sevens = (uvec2(word >> 14 * s.x) >> uvec2(0, 7)) & 0x7F;
    return odd_scaled(negated(codes, even_signs(sevens)), factor, word >> 28);
}

// Two indices, from their low bytes and their high bits.
uvec2 two_indices(uint low, uvec2 high) { return uvec2(low & 0xFF, low >> 8) | high << 8; }

// Values in eighths. Each is a level of the grid plus an eighth, or minus one if `lowered`.
uvec4 iq1_eighths(uvec2 indices, bvec2 lowered) {
    uvec2 entries = uvec2(grids_data[IQ1_GRID + indices.x], grids_data[IQ1_GRID + indices.y]);
    uvec2 least = mix(uvec2((128 - 7) * EACH_BYTE), uvec2((128 - 9) * EACH_BYTE), lowered);
    uvec4 codes = (entries.xxyy >> uvec4(0, 4, 0, 4)) & 3 * EACH_BYTE;
    return (codes << 3) + least.xxyy ^ TOP_BITS;
}

// d: 2, indices' low bits: 32, then for each 32 values two bytes: three high bits of each of four
// indices, three of scale, and one that lowers
Strip unpack_iq1_s(Row row, Block at, uvec4 s) {
    uint bits = field(word_from(row, at.body + 32 + 4 * quarter_of(s), PACKED), s.y, 16);
    uvec2 high = (uvec2(bits >> 6 * s.x) >> uvec2(0, 3)) & 7;
    uvec2 indices = two_indices(own_short(row, at.body, s, PACKED), high);
    return odd_scaled(iq1_eighths(indices, bvec2(bits >> 15)), f16_from(row, at.rest) * 0.125,
                      field(bits, 4, 3));
}

// indices' low bits: 32, a nibble for each of three high bits and one that lowers: 16, then four
// times two bytes: four scales of three bits, and a quarter of d
Strip unpack_iq1_m(Row row, uint at, uvec4 s) {
    uvec2 high = uvec2(word_at(row, at + 32 + 4 * quarter_of(s)) >> 8 * place_of(s)) >> uvec2(0, 4);
    uvec2 indices = two_indices(own_short(row, at, s, true), high & 7);
    uvec2 tail = uvec2(word_at(row, at + 48), word_at(row, at + 52));
    uvec2 d = (tail >> 12 & 0xF) | tail >> 28 << 4;
    uint scale = field(field(tail[s.w], s.z, 16), place_of(s), 3);
    return odd_scaled(iq1_eighths(indices, bvec2(high & 8)), from_f16(d.x | d.y << 8) * 0.125,
                      scale);
}

// d: 2, then for each 32 values, indices: 4, signs and scale: 4
Strip unpack_iq2_xxs(Row row, Block at, uvec4 s) {
    uvec4 runs = body_quad(row, at.body + 16 * quarter_of(s));
    uvec2 run = mix(runs.xy, runs.zw, bvec2(s.y));
    uint indices = field(run.x, s.x, 16);
    uvec4 codes = iq2_entries(IQ2_XXS_GRID, two_indices(indices, uvec2(0)));
    return signed_and_scaled(codes, run.y, s, f16_from(row, at.rest) * 0.125);
}

// d: 2, indices of nine bits below seven signs: 64, scales: 8
Strip unpack_iq2_xs(Row row, uint at, uvec4 s) {
    uint word = quad_from(row, at + 2 + 16 * quarter_of(s))[place_of(s)];
    uvec2 both = uvec2(word & 0xFFFF, word >> 16);
    uvec4 codes = iq2_entries(IQ2_XS_GRID, both & 0x1FF);
    return odd_scaled(negated(codes, even_signs(both >> 9)), f16_from(row, at) * 0.125,
                      own_nibble(row, at + 66, s));
}

// d: 2, indices' low bits: 32, signs: 32, indices' high bits: 8, scales: 8
Strip unpack_iq2_s(Row row, Block at, uvec4 s) {
    uint high = own_nibble(row, at.body + 64, s);
    uvec2 indices = two_indices(own_short(row, at.body, s, PACKED), uvec2(high & 3, high >> 2));
    uvec4 codes = iq2_entries(IQ2_S_GRID, indices);
    return odd_scaled(negated(codes, own_short(row, at.body + 32, s, PACKED)),
                      f16_from(row, at.rest) * 0.125, own_nibble(row, at.body + 72, s));
}

// d: 2, indices: 64, signs and scales: 32
Strip unpack_iq3_xxs(Row row, Block at, uvec4 s) {
    uint indices = body_quad(row, at.body + 16 * quarter_of(s))[place_of(s)];
    uint word = word_from(row, at.body + 64 + 8 * quarter_of(s) + 4 * s.y, PACKED);
    uvec4 codes;
    UNROLL for (uint i = 0; i < 4; i++) codes[i] = grids_data[IQ3_XXS_GRID + field(indices, i, 8)];
    return signed_and_scaled(codes, word, s, f16_from(row, at.rest) * 0.25);
}

// d: 2, indices' low bits: 64, their high bits: 8, signs: 32, scales: 4
Strip unpack_iq3_s(Row row, uint at, uvec4 s) {
    uint low = quad_from(row, at + 2 + 16 * quarter_of(s))[place_of(s)];
    uint high = own_nibble(row, at + 66, s);
    uvec4 codes;
    UNROLL for (uint i = 0; i < 4; i++) {
        codes[i] = grids_data[IQ3_S_GRID + (field(low, i, 8) | field(high, i, 1) << 8)];
    }
    return odd_scaled(negated(codes, own_short(row, at + 74, s, false)), f16_from(row, at),
                      field(byte_from(row, at + 106 + quarter_of(s)), s.y, 4));
}

// An entry of IQ4's grid has the levels of two codes. GLSL has no instruction that permutes bytes,
// and selecting among 16 levels by masks takes three times the instructions.
uvec4 iq4_levels(uvec4 codes) {
    uvec4 pairs = codes | codes >> 4, levels;
    UNROLL for (uint i = 0; i < 4; i++) {
        levels[i] = uint(iq4_grid[pairs[i] & 0xFF]) | uint(iq4_grid[pairs[i] >> 16 & 0xFF]) << 16;
    }
    return levels;
}

// d: 2, codes: 16
Strip unpack_iq4_nl(Row row, Block at, uvec4 s) {
    Strip indices = unpack_q4_0(row, at, s);
    return Strip(iq4_levels(indices.codes), indices.scale, 0);
}

// d: 2, scales' high bits: 2, their low bits: 4, codes: 128
Strip unpack_iq4_xs(Row row, Block at, uvec4 s) {
    uint pair = number_of(s) / 2, head = word_at(row, at.rest);
    uint scale = field(word_at(row, at.rest + 4), pair, 4) | field(head >> 16, pair, 2) << 4;
    uvec4 indices = fields(body_quad(row, at.body + 64 * s.w + 32 * s.z + 16 * s.y), s.x, 4);
    return Strip(iq4_levels(indices), from_f16(head) * (int(scale) - 32), 0);
}
