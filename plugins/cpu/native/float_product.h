// The inner loop for weights of a plain type, and for attention: f32 rows by one panel.
#pragma once

#include "panels.h"

enum { FLOAT_ROWS = 6 };

// Rows of f32, each with `stride` bytes from one element to the next.
typedef struct {
    const char *rows[FLOAT_ROWS];
    int64_t stride;
} od_matrix;

// c[r][0:16] (+)= sum over i < k of a[r][i] * b[i][0:16], with `b_step` bytes from one i to the
// next.
typedef struct {
    float *c;
    int64_t c_stride;
    bool accumulate, streaming;
    od_matrix a;
    const char *b;
    int64_t b_step, k;
} float_product;

OD_INLINE void multiply_fixed(float_product p, int type, int rows) {
    vf sums[FLOAT_ROWS][2];
    OD_UNROLL
    for (int r = 0; r < rows; r++) {
        sums[r][0] = p.accumulate ? vf_load(p.c + r * p.c_stride) : vf_zero();
        sums[r][1] = p.accumulate ? vf_load(p.c + r * p.c_stride + LANES) : vf_zero();
    }
    for (int64_t i = 0; i < p.k; i++) {
        const char *b = p.b + i * p.b_step;
        if (p.streaming) prefetch(b, PREFETCH_BYTES);
        vf low = vf_load_plain(b, type), high = vf_load_plain(b + LANES * plain_size(type), type);
        OD_UNROLL
        for (int r = 0; r < rows; r++) {
            vf a = vf_splat(load_f32(p.a.rows[r] + i * p.a.stride));
            sums[r][0] = vf_fma(a, low, sums[r][0]);
            sums[r][1] = vf_fma(a, high, sums[r][1]);
        }
    }
    OD_UNROLL
    for (int r = 0; r < rows; r++) {
        vf_store(p.c + r * p.c_stride, sums[r][0]);
        vf_store(p.c + r * p.c_stride + LANES, sums[r][1]);
    }
}

// A constant number of rows lets the sums live in registers.
OD_INLINE void multiply_floats(float_product p, int type, int64_t rows) {
    switch (rows) {
    case 1: multiply_fixed(p, type, 1); break;
    case 2: multiply_fixed(p, type, 2); break;
    case 3: multiply_fixed(p, type, 3); break;
    case 4: multiply_fixed(p, type, 4); break;
    case 5: multiply_fixed(p, type, 5); break;
    default: multiply_fixed(p, type, FLOAT_ROWS);
    }
}
