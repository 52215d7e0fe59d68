// A row of K activations in int8 is K quants, and then two floats for each piece: its scale, and
// the sum of its values, by which a matmul multiplies a weight's bias.

#include "blocks.h"

#define ACTIVATION_BLOCK 32
#define SMALLEST_NORMAL bits_float(0x00800000u)

DEVICE GLOBAL float *piece_factors(Address row, i64 depth, i64 index) {
    return (GLOBAL float *)(row + depth) + 2 * index;
}

// Loads a piece of int8 activations, with the sum of its values in `bias`.
DEVICE Piece load_activations(Address row, i64 depth, i64 index) {
    Piece piece;
    load_bytes(row + PIECE * index, 16, piece.quants);
    const u64 both = AT(u64, piece_factors(row, depth, index));
    return scaled(piece, bits_float((u32)both), bits_float(both >> 32));
}

// What the threads of a block tell each other while they quantize.
typedef struct {
    float4 peaks[THREADS / 4];
    uint4 quants[THREADS / 4];
} Quantizer;

DEVICE float largest(float4 x) { return fmax(fmax(x.x, x.y), fmax(x.z, x.w)); }

// Rounds four neighbours, and stores them if they are `wanted`. They are `index` elements into the
// `rows`, each of `depth`. The whole block calls this together, and each eight threads have one
// block of activations, in order.
DEVICE void store_activations(LOCAL Quantizer *shared, View rows, i64 depth, i64 index, bool wanted,
                              const float values[4]) {
    const i32 thread = thread_index();
    ((LOCAL float *)shared->peaks)[thread] =
        fmax(fmax(fabs(values[0]), fabs(values[1])), fmax(fabs(values[2]), fabs(values[3])));
    sync_block();
    const float peak =
        fmax(largest(shared->peaks[thread / 4]), largest(shared->peaks[thread / 4 ^ 1]));
    // This multiplies, since a GPU's division need not give 1 for 127 / 127.
    const float scale = peak * (1.0f / 127.0f);
    const float inverse = scale >= SMALLEST_NORMAL ? 1.0f / scale : 0.0f;
    u32 word = 0;
    UNROLL for (i32 i = 0; i < 4; i++) {
        word |= (u32)((i32)fmax(rint(values[i] * inverse), -127.0f) & 255) << 8 * i;
    }
    ((LOCAL u32 *)shared->quants)[thread] = word;
    sync_block();
    if (!wanted || thread % 4) return;

    const uint4 piece = shared->quants[thread / 4];
    i32 sum = dot4(piece.y, EACH_BYTE, dot4(piece.x, EACH_BYTE, 0));
    sum = dot4(piece.w, EACH_BYTE, dot4(piece.z, EACH_BYTE, sum));
    const u64 first = peel(&index, depth);
    const Address row = row_at(rows, 0, index).data;
    AT(uint4, row + first) = piece;
    AT(u64, piece_factors(row, depth, first / PIECE)) =
        float_bits(scale) | (u64)float_bits(scale * sum) << 32;
}
