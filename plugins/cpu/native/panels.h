// Weights in panels: sixteen rows interleaved, so that each vector lane owns one output and sums
// its products in the order of k, however many rows of activations go by.
//
//   a plain type:  [k][16 rows] elements
//   a block type:  for each block, [16 rows] f16 scales, then [quant bytes / 4][16 rows][4] bytes
#pragma once

#include "simd.h"

enum { PANEL = 2 * LANES, BLOCK = 32, SCALE_BYTES = 2, GROUP = 4, Q4_OFFSET = 8 };

OD_INLINE bool is_block_type(int type) { return type == OD_q8_0 || type == OD_q4_0; }

// Q8_0 has a signed byte for each element. Q4_0 adds Q4_OFFSET, and keeps element i in the low half
// of byte i and element i + 16 in the high half.
OD_INLINE int quant_bytes(int type) { return type == OD_q8_0 ? BLOCK : BLOCK / 2; }
OD_INLINE int panel_block_bytes(int type) { return PANEL * (SCALE_BYTES + quant_bytes(type)); }

OD_INLINE int64_t panel_bytes(int type, int64_t k) {
    return is_block_type(type) ? k / BLOCK * panel_block_bytes(type) : k * PANEL * plain_size(type);
}

// Interleaves `columns` of `rows` rows of `b`, from row `first` on. The other rows are zeros.
void pack_panel(char *panel, const od_view *b, int64_t first, int64_t rows, od_range columns);

// Writes row `row` and head `head` of `table`, packed or not, to `out` as `type`.
void read_row(od_row out, int type, const od_view *table, int64_t row, int64_t head);

// Writes `x`, of any type, to `out`, of a plain one.
void convert_row(od_row out, int out_type, od_row x, int type);

OD_INLINE void prefetch(const char *p, int ahead) {
    const char *later = (const char *)((uintptr_t)p + (uintptr_t)ahead);
#if defined(OD_AVX2)
    _mm_prefetch(later, _MM_HINT_T0);
#elif defined(__GNUC__)
    __builtin_prefetch(later);
#else
    (void)later;
#endif
}

enum { PREFETCH_BYTES = 2048, FLOAT_ROWS = 6 };

// Rows of f32, with strides in bytes.
typedef struct {
    const char *data;
    int64_t row_stride, stride;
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
            vf a = vf_splat(load_f32(p.a.data + r * p.a.row_stride + i * p.a.stride));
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
