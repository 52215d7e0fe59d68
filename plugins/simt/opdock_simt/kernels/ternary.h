// The routines of `blocks.h` for TQ1_0 and TQ2_0, whose values are -1, 0 and 1 times a scale.

// Each byte is a fraction of 256. This gives its first digit in base 3 once it is multiplied by
// `power`, which drops the digits before. Bytes go two at a time, with room for their products.
DEVICE u32 ternary_digits(u32 bytes, u32 power) {
    const u32 spaced = 0x00ff00ffu;
    const u32 even = ((bytes & spaced) * power & spaced) * 3;
    const u32 odd = ((bytes >> 8 & spaced) * power & spaced) * 3;
    return (even >> 8 & spaced) | (odd & ~spaced);
}

// For an exponent below 8.
DEVICE u32 power_of_three(u32 exponent) {
    return (exponent & 1 ? 3 : 1) * (exponent & 2 ? 9 : 1) * (exponent & 4 ? 81 : 1);
}

// Runs of 32, 16 and 4 bytes, f16 scale. A run's first digits come first. Its bytes have five, but
// the last run's have four, and so make the last piece.
DEVICE Piece unpack_tq1_0(Parts block, u32 at) {
    const bool last = at == 15;
    const u32 power = power_of_three(at < 10 ? at / 2 : at - 10);
    Piece piece = fields(block.body + (at < 10 ? 16 * (at % 2) : 32), block.alignment, 0, 8);
    const u32 last_run = word_at(block.rest, 2);
    UNROLL for (i32 i = 0; i < 4; i++) {
        piece.quants[i] =
            ternary_digits(last ? last_run : piece.quants[i], last ? power_of_three(i) : power);
    }
    return scaled(piece, half_at(block.rest + 4), 0.0f);
}

// 64 bytes of bit pairs, f16 scale
DEVICE Piece unpack_tq2_0(Parts block, u32 at) {
    return scaled(bit_pairs(block, 0, at), half_at(block.rest), 0.0f);
}
