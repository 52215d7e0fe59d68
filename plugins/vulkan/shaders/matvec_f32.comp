// The matmul of few rows in f32. In each turn a thread takes one strip of each column.
#version 460
#include "kernel.glsl"

#define ACTIVATIONS Segment a
#include "matvec.glsl"

CONSTANT(6) bool WIDE = false;

void accumulate(const bool other, Row weights[COLUMNS], uint lane) {
    for (uint n = lane, strips = ceil_div(depth, STRIP); n < strips; n += LANES) {
        mat4 activations[ROWS];
        UNROLL for (uint i = 0; i < ROWS; i++) {
            activations[i] = load_strip(OD_f32, WIDE, row_of(a, row_index(i)), n, depth);
        }
        UNROLL for (uint j = 0; j < COLUMNS; j++) {
            mat4 values = load_strip(other ? OTHER_TYPE : TYPE, WIDE, weights[j], n, depth);
            UNROLL for (uint i = 0; i < ROWS; i++) sums[i][j] += strip_dot(activations[i], values);
        }
    }
}
