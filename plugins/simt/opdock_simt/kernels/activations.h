// A row of K activations in int8 is K quants, and then two floats for each piece: its scale, and
// the sum of its values, by which a matmul multiplies a weight's bias.

#include "blocks.h"

#define ACTIVATION_BLOCK 32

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
