// Vectors for the instruction set being compiled, and what is built from them on any.
#pragma once

#if defined(OD_AVX2)
#include "simd_avx2.h"
#elif defined(OD_NEON)
#include "simd_neon.h"
#else
#include "simd_portable.h"
#endif

enum { LANES = 8 };
static const float LOG2_E = 1.442695041f;

OD_INLINE vf vf_zero(void) { return vf_splat(0); }

OD_INLINE vf vf_load_plain(const char *p, int type) {
    return type == OD_f16 ? vf_load_f16(p) : type == OD_bf16 ? vf_load_bf16(p) : vf_load(p);
}

// One row of a view, of a plain type. Its tail goes through the same vector code as the rest.
typedef struct {
    char *data;
    int64_t stride, length;
} od_row;

OD_INLINE od_row row_of(const od_view *v, int64_t row) {
    return (od_row){row_at(v, row), v->stride[3], v->shape[3]};
}

// Row `inner` of entry `outer` of a view of three axes.
OD_INLINE od_row row_in(const od_view *v, int64_t outer, int64_t inner) {
    return (od_row){v->data + outer * v->stride[1] + inner * v->stride[2], v->stride[3],
                    v->shape[3]};
}

// The eight elements from `at` on, with `pad` past the end of the row.
OD_INLINE vf row_load_as(od_row row, int type, int64_t at, float pad) {
    const char *p = row.data + at * row.stride;
    int64_t count = row.length - at;
    if (count >= LANES && row.stride == plain_size(type) && type != OD_i32) {
        return vf_load_plain(p, type);
    }
    if (count >= LANES && row.stride == 0) return vf_splat(load_plain(p, type));
    float lanes[LANES];
    for (int i = 0; i < LANES; i++)
        lanes[i] = i < count ? load_plain(p + i * row.stride, type) : pad;
    return vf_load(lanes);
}

OD_INLINE void row_store_as(od_row row, int type, int64_t at, vf x) {
    char *p = row.data + at * row.stride;
    int64_t count = row.length - at;
    bool dense = count >= LANES && row.stride == plain_size(type);
    if (dense && type == OD_f32) {
        vf_store(p, x);
    } else if (dense && type == OD_f16) {
        vf_store_f16(p, x);
    } else {
        float lanes[LANES];
        vf_store(lanes, x);
        for (int i = 0; i < LANES && i < count; i++)
            store_plain(p + i * row.stride, type, lanes[i]);
    }
}

OD_INLINE vf row_load(od_row row, int64_t at) { return row_load_as(row, OD_f32, at, 0); }
OD_INLINE void row_store(od_row row, int64_t at, vf x) { row_store_as(row, OD_f32, at, x); }

// Whole vectors, side by side. A kernel may keep a copy of its loop for such rows, with no checks.
OD_INLINE bool is_dense(od_row row) {
    return row.stride == sizeof(float) && row.length % LANES == 0;
}

OD_INLINE vf row_get(od_row row, bool dense, int64_t at) {
    return dense ? vf_load(row.data + 4 * at) : row_load(row, at);
}

OD_INLINE void row_set(od_row row, bool dense, int64_t at, vf x) {
    dense ? vf_store(row.data + 4 * at, x) : row_store(row, at, x);
}

// e^x = 2^n e^r, where n = round(x / ln 2) and so |r| <= ln 2 / 2. Subnormal results are zero.
OD_INLINE vf vf_exp(vf x) {
    const float smallest = -87.336548f, past_largest = 89;
    const float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f; // n * ln2_high is exact.
    // Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
    const vf rounder = vf_splat(0x1.8p23f + 127);
    vf clamped = vf_min(vf_splat(past_largest), x);
    vf shifted = vf_fma(clamped, vf_splat(LOG2_E), rounder), n = vf_sub(shifted, rounder);
    vf r = vf_fma(n, vf_splat(-ln2_low), vf_fma(n, vf_splat(-ln2_high), clamped));
    static const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vf series = vf_splat(1 / 5040.f);
    OD_UNROLL
    for (int i = 0; i < 7; i++) series = vf_fma(series, r, vf_splat(taylor[i]));
    // 2^128 is not a float, so its last doubling goes to the series.
    vf capped = vf_min(vf_add(rounder, vf_splat(127)), shifted);
    series = vf_fma(series, vf_sub(shifted, capped), series);
    return vf_if_less(x, vf_splat(smallest), vf_zero(),
                      vf_mul(series, vf_bits_to_exponent(capped)));
}

// e^-x for x >= 0. It is quicker than vf_exp, but its error grows with x, as a softmax allows.
OD_INLINE vf vf_decay(vf x) {
    const vf rounder = vf_splat(0x1.8p23f + 127);
    vf halvings = vf_min(vf_splat(127), vf_mul(x, vf_splat(LOG2_E)));
    vf shifted = vf_sub(rounder, halvings), r = vf_add(halvings, vf_sub(shifted, rounder));
    static const float minimax[] = {0.00967151266f, -0.0555073374f, 0.240222421f, -0.693146978f, 1};
    vf series = vf_splat(-0.00132647269f);
    OD_UNROLL
    for (int i = 0; i < 5; i++) series = vf_fma(series, r, vf_splat(minimax[i]));
    return vf_mul(series, vf_bits_to_exponent(shifted));
}

// x / (1 + e^-y)
OD_INLINE vf vf_times_sigmoid(vf x, vf y) {
    return vf_div(x, vf_add(vf_splat(1), vf_exp(vf_sub(vf_zero(), y))));
}

OD_INLINE vf vf_tanh(vf x) {
    vf far = vf_sub(vf_times_sigmoid(vf_splat(2), vf_add(x, x)), vf_splat(1));
    // Near zero that difference cancels, and the series is better.
    vf square = vf_mul(x, x);
    vf series = vf_fma(square, vf_splat(-17 / 315.f), vf_splat(2 / 15.f));
    series = vf_fma(square, vf_fma(square, series, vf_splat(-1 / 3.f)), vf_splat(1));
    return vf_if_less(vf_abs(x), vf_splat(0.1875f), vf_mul(x, series), far);
}
