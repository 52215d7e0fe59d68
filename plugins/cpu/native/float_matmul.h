// The inner loop for weights of a plain type, and for attention: f32 rows by a panel, or by two.
#pragma once

#include "lookahead.h"
#include "panel_vector.h"

#if defined(OD_AVX2) || defined(OD_NEON)
enum { FLOAT_ROWS = 6, FLOAT_UNROLL = 4 };
#else
enum { FLOAT_ROWS = 6, FLOAT_UNROLL = 1 }; // Unrolled, plain C takes a minute to compile.
#endif

// c[r][0:16] (+)= sum over i < k of a[r][i] * b[i][0:16]. Steps are bytes from one i to the next.
// A second stream has its b `apart` bytes on, and its rows of c after the first's.
typedef struct {
    float *const *c;
    bool accumulate;
    const char *const *a, *b;
    int64_t a_step, b_step, k, apart;
    lookahead ahead;
    bool is_streaming; // Prefetch as for streaming, whatever the number of rows.
} float_matmul;

OD_INLINE void add_term(vp sums[], const float_matmul *p, int64_t i, int type, int rows,
                        int streams) {
    OD_UNROLL
    for (int stream = 0; stream < streams; stream++, sums += rows) {
        vp b = vp_load_plain(p->b + stream * p->apart + i * p->b_step, type);
        OD_UNROLL
        for (int r = 0; r < rows; r++) {
            vp_accumulate(&sums[r], vp_splat(load_f32(p->a[r] + i * p->a_step)), b);
        }
    }
}

OD_INLINE void multiply_fixed(float_matmul p, int type, int rows, int streams) {
    vp sums[FLOAT_ROWS] = {0};
    OD_UNROLL
    for (int r = 0; r < rows * streams; r++) sums[r] = p.accumulate ? vp_load(p.c[r]) : vp_zero();
    const cache_level level = p.is_streaming ? SECOND_LEVEL : level_for(rows);
    const int64_t unrolled = p.k - p.k % FLOAT_UNROLL;
    for (int64_t i = 0; i < unrolled; i += FLOAT_UNROLL) {
        look_ahead(&p.ahead, FLOAT_UNROLL * PANEL * plain_size(type), streams, level);
        OD_UNROLL
        for (int j = 0; j < FLOAT_UNROLL; j++) add_term(sums, &p, i + j, type, rows, streams);
    }
    OD_KEEP_LOOP
    for (int64_t i = unrolled; i < p.k; i++) add_term(sums, &p, i, type, rows, streams);
    OD_UNROLL
    for (int r = 0; r < rows * streams; r++) vp_store(p.c[r], sums[r]);
}

// A constant number of rows lets the sums live in registers.
OD_INLINE void multiply_floats(float_matmul p, int type, int64_t rows) {
    switch (rows) {
    case 1: p.apart ? multiply_fixed(p, type, 1, 2) : multiply_fixed(p, type, 1, 1); break;
    case 2: p.apart ? multiply_fixed(p, type, 2, 2) : multiply_fixed(p, type, 2, 1); break;
    case 3: p.apart ? multiply_fixed(p, type, 3, 2) : multiply_fixed(p, type, 3, 1); break;
    case 4: multiply_fixed(p, type, 4, 1); break;
    case 5: multiply_fixed(p, type, 5, 1); break;
    default: multiply_fixed(p, type, FLOAT_ROWS, 1);
    }
}
