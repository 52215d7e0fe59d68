// The inner loop for block weights: int8 activations by one panel.
//
// A block's products are summed as integers, exactly. The blocks are then added in order.
#pragma once

#include "panels.h"

enum { INT8_ROWS = 4 };

typedef struct {
    int8_t quants[BLOCK];
    float scale;
    // -Q4_OFFSET times the sum of the first two quants of every four, and of the last two. Starting
    // the two 16-bit sums of a lane from here takes Q4_0's offset out at no cost.
    int16_t q4_start[2];
} int8_block;

#ifdef OD_AVX2

OD_INLINE __m256i load_bytes(const char *p) { return _mm256_loadu_si256((const void *)p); }
OD_INLINE __m256i splat_group(const void *p) { return _mm256_set1_epi32(load_i32(p)); }

// The empty statement pins the order of the additions. GCC would make a tree of them, and spill.
OD_INLINE __m256i settled(__m256i sum) {
#ifdef __GNUC__
    __asm__ volatile("" : "+x"(sum));
#endif
    return sum;
}

OD_INLINE void block_dots_q4_0(vf dots[][2], const char *quants, const int8_block *a,
                               int64_t a_stride, int rows) {
    const __m256i nibble = _mm256_set1_epi8(0xF);
    // Sixteen products of at most 8 * 127 fit 16 bits. What wraps on the way wraps back.
    __m256i sums[INT8_ROWS][2];
    OD_UNROLL
    for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat_group(a[r * a_stride].q4_start);
    OD_UNROLL
    for (int at = 0; at < BLOCK / 2; at += GROUP) {
        __m256i bytes[2] = {load_bytes(quants + at * PANEL),
                            load_bytes(quants + at * PANEL + LANES * GROUP)};
        OD_UNROLL
        for (int high = 0; high < 2; high++) {
            __m256i w[2];
            OD_UNROLL
            for (int h = 0; h < 2; h++) {
                w[h] = _mm256_and_si256(high ? _mm256_srli_epi16(bytes[h], 4) : bytes[h], nibble);
            }
            OD_UNROLL
            for (int r = 0; r < rows; r++) {
                __m256i x = splat_group(a[r * a_stride].quants + at + high * BLOCK / 2);
                sums[r][0] = settled(_mm256_add_epi16(sums[r][0], _mm256_maddubs_epi16(w[0], x)));
                sums[r][1] = settled(_mm256_add_epi16(sums[r][1], _mm256_maddubs_epi16(w[1], x)));
            }
        }
    }
    OD_UNROLL
    for (int i = 0; i < 2 * rows; i++) {
        __m256i wide = _mm256_madd_epi16(sums[i / 2][i % 2], _mm256_set1_epi16(1));
        dots[i / 2][i % 2] = _mm256_cvtepi32_ps(wide);
    }
}

OD_INLINE void block_dots_q8_0(vf dots[][2], const char *quants, const int8_block *a,
                               int64_t a_stride, int rows) {
    const __m256i ones = _mm256_set1_epi16(1);
    OD_UNROLL
    for (int h = 0; h < 2; h++) {
        __m256i sums[INT8_ROWS] = {0};
        OD_UNROLL
        for (int at = 0; at < BLOCK; at += GROUP) {
            // maddubs wants one side unsigned, so the weight's sign moves to the activation.
            __m256i w = load_bytes(quants + at * PANEL + h * LANES * GROUP);
            __m256i size = _mm256_abs_epi8(w);
            OD_UNROLL
            for (int r = 0; r < rows; r++) {
                __m256i x = _mm256_sign_epi8(splat_group(a[r * a_stride].quants + at), w);
                __m256i products = _mm256_madd_epi16(_mm256_maddubs_epi16(size, x), ones);
                sums[r] = settled(_mm256_add_epi32(sums[r], products));
            }
        }
        OD_UNROLL
        for (int r = 0; r < rows; r++) dots[r][h] = _mm256_cvtepi32_ps(sums[r]);
    }
}

OD_INLINE void block_dots(vf dots[][2], int type, const char *quants, const int8_block *a,
                          int64_t a_stride, int rows) {
    if (type == OD_q4_0) {
        block_dots_q4_0(dots, quants, a, a_stride, rows);
    } else {
        block_dots_q8_0(dots, quants, a, a_stride, rows);
    }
}

#else

OD_INLINE void block_dots(vf dots[][2], int type, const char *quants, const int8_block *a,
                          int64_t a_stride, int rows) {
    int16_t w[PANEL][BLOCK];
    for (int lane = 0; lane < PANEL; lane++) {
        uint8_t bytes[BLOCK];
        for (int at = 0; at < quant_bytes(type); at += GROUP) {
            memcpy(bytes + at, quants + at * PANEL + lane * GROUP, GROUP);
        }
        for (int i = 0; i < quant_bytes(type); i++) {
            w[lane][i] =
                (int16_t)(type == OD_q8_0 ? (int8_t)bytes[i] : (bytes[i] & 0xF) - Q4_OFFSET);
            if (type == OD_q4_0) w[lane][i + BLOCK / 2] = (int16_t)((bytes[i] >> 4) - Q4_OFFSET);
        }
    }
    for (int r = 0; r < rows; r++) {
        int16_t x[BLOCK];
        for (int i = 0; i < BLOCK; i++) x[i] = a[r * a_stride].quants[i];
        for (int lane = 0; lane < PANEL; lane++) {
            int32_t sum = 0;
            for (int i = 0; i < BLOCK; i++) sum += w[lane][i] * x[i];
            dots[r][lane / LANES].lane[lane % LANES] = (float)sum;
        }
    }
}

#endif

// c[r][0:16] (+)= a[r] . panel, over `blocks` blocks. The rows of `a` are `a_stride` blocks apart.
typedef struct {
    float (*c)[PANEL];
    bool accumulate;
    const int8_block *a;
    int64_t a_stride;
    const char *panel;
    int64_t blocks;
} int8_product;

OD_INLINE void multiply_int8_fixed(int8_product p, int type, int rows) {
    vf sums[INT8_ROWS][2];
    OD_UNROLL
    for (int r = 0; r < rows; r++) {
        sums[r][0] = p.accumulate ? vf_load(p.c[r]) : vf_zero();
        sums[r][1] = p.accumulate ? vf_load(p.c[r] + LANES) : vf_zero();
    }
    for (int64_t i = 0; i < p.blocks; i++, p.a++, p.panel += panel_block_bytes(type)) {
        OD_UNROLL
        for (int at = 0; at < panel_block_bytes(type); at += CACHE_LINE) {
            prefetch(p.panel, PREFETCH_BYTES + at);
        }
        vf dots[INT8_ROWS][2];
        block_dots(dots, type, p.panel + PANEL * SCALE_BYTES, p.a, p.a_stride, rows);
        vf low = vf_load_f16(p.panel), high = vf_load_f16(p.panel + LANES * SCALE_BYTES);
        OD_UNROLL
        for (int r = 0; r < rows; r++) {
            vf scale = vf_splat(p.a[r * p.a_stride].scale);
            sums[r][0] = vf_fma(dots[r][0], vf_mul(low, scale), sums[r][0]);
            sums[r][1] = vf_fma(dots[r][1], vf_mul(high, scale), sums[r][1]);
        }
    }
    OD_UNROLL
    for (int r = 0; r < rows; r++) {
        vf_store(p.c[r], sums[r][0]);
        vf_store(p.c[r] + LANES, sums[r][1]);
    }
}

OD_INLINE void multiply_int8(int8_product p, int type, int64_t rows) {
    switch (rows) {
    case 1: multiply_int8_fixed(p, type, 1); break;
    case 2: multiply_int8_fixed(p, type, 2); break;
    case 3: multiply_int8_fixed(p, type, 3); break;
    default: multiply_int8_fixed(p, type, INT8_ROWS);
    }
}
