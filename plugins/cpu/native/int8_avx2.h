// Integer dot products on AVX2. int8_portable.h documents the functions.
#pragma once

#include "int8_matmul.h"

// The largest weights whose products with 127 fit 16 bits, sixteen at a time. Eight always fit.
enum { FITS_BLOCK = 16, HALF_WORD_BYTES = WORD_BYTES / 2 };

OD_INLINE __m256i splat_word(const void *p) { return _mm256_set1_epi32(load_i32(p)); }
OD_INLINE __m256i splat_16_bytes(const void *p) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(p));
}

// The empty statement pins the order of the additions. GCC would make a tree of them, and spill.
OD_INLINE __m256i settled(__m256i sum) {
#ifdef OD_AVX2_ASSEMBLY
    __asm__ volatile("" : "+x"(sum));
#endif
    return sum;
}

// Loading again is cheaper than keeping on the stack, which GCC would do.
OD_INLINE void forget_loads(void) {
#ifdef OD_AVX2_ASSEMBLY
    __asm__ volatile("" ::: "memory");
#endif
}

// One group's bits of a plane, for eight rows, moved to bit `to` of each byte.
OD_INLINE __m256i load_fields(const char *plane, int bits, int group, int to) {
    __m256i x = load_32_bytes(plane + group_offset(bits, group));
    int from = group_shift(bits, group);
    if (from > to) x = _mm256_srli_epi16(x, from - to);
    if (from < to) x = _mm256_slli_epi16(x, to - from);
    return bits == 8 ? x : _mm256_and_si256(x, _mm256_set1_epi32((int)(field_mask(bits) << to)));
}

// One group's levels, for half `h` of the rows.
OD_INLINE __m256i load_levels(block_source s, const od_format *f, int group, int h) {
    if (s.is_wide) return load_32_bytes(s.wide->levels[group] + h * HALF_WORD_BYTES);
    const char *low = s.codes + h * HALF_WORD_BYTES, *high = low + f->low_bits * WORD_BYTES;
    __m256i x = load_fields(low, f->low_bits, group, 0);
    if (f->high_bits) x = _mm256_or_si256(x, load_fields(high, f->high_bits, group, f->low_bits));
    return f->levels ? _mm256_shuffle_epi8(splat_16_bytes(f->levels), x) : x;
}

OD_INLINE void widen_block(wide_block *wide, const od_format *f, const char *codes) {
    OD_UNROLL
    for (int i = 0; i < 2 * GROUPS; i++) {
        _mm256_storeu_si256((void *)(wide->levels[i / 2] + i % 2 * HALF_WORD_BYTES),
                            load_levels((block_source){.codes = codes}, f, i / 2, i % 2));
    }
}

// The scale of the span that has `group`, for half `h` of the rows, in both halves of each lane.
OD_INLINE __m256i load_scales(block_source s, const od_format *f, int group, int h) {
    if (!span_count(f)) return _mm256_set1_epi16(1);
    __m256i bytes = splat_16_bytes(scales_of(s, f, group / (GROUPS / 2)));
    __m256i rows = _mm256_setr_epi32(0, 0x01010101, 0x02020202, 0x03030303, 0x04040404, 0x05050505,
                                     0x06060606, 0x07070707);
    __m256i x = _mm256_shuffle_epi8(bytes, _mm256_add_epi8(rows, _mm256_set1_epi8(h * LANES)));
    return _mm256_srai_epi16(x, 8);
}

// The values from which a lane's two sums start, so that the weights' zero is subtracted. The sums
// may wrap on the way, but end in range.
OD_INLINE __m256i starting_sums(const int8_block *a, const od_format *f, int first, int groups) {
    if (f->zero == 0) return _mm256_setzero_si256();
    if (groups == GROUPS && f->zero == USUAL_ZERO) return splat_word(a->usual_start);
    __m256i pair = splat_word(a->half_pairs[first / (GROUPS / 2)]);
    if (groups == GROUPS) pair = _mm256_add_epi16(pair, splat_word(a->half_pairs[1]));
    return _mm256_mullo_epi16(pair, _mm256_set1_epi16((short)-f->zero));
}

// For small, unsigned levels: a whole block or half of one is summed in 16 bits.
OD_INLINE void small_dots(__m256i dots[][2], const od_format *f, block_source s,
                          const int8_block *const a[], int rows) {
    int groups = f->span == BLOCK && f->largest <= FITS_BLOCK ? GROUPS : GROUPS / 2;
    OD_UNROLL
    for (int first = 0; first < GROUPS; first += groups) {
        __m256i sums[INT8_ROWS][2];
        OD_UNROLL
        for (int r = 0; r < rows; r++) {
            sums[r][0] = sums[r][1] = starting_sums(a[r], f, first, groups);
        }
        OD_UNROLL
        for (int i = 0; i < groups; i++) {
            __m256i w[2] = {load_levels(s, f, first + i, 0), load_levels(s, f, first + i, 1)};
            OD_UNROLL
            for (int r = 0; r < rows; r++) {
                __m256i x = splat_word(a[r]->quants + (first + i) * GROUP);
                sums[r][0] = settled(_mm256_add_epi16(sums[r][0], _mm256_maddubs_epi16(w[0], x)));
                sums[r][1] = settled(_mm256_add_epi16(sums[r][1], _mm256_maddubs_epi16(w[1], x)));
            }
        }
        __m256i scales[2] = {load_scales(s, f, first, 0), load_scales(s, f, first, 1)};
        OD_UNROLL
        for (int i = 0; i < 2 * rows; i++) {
            __m256i dot = _mm256_madd_epi16(sums[i / 2][i % 2], scales[i % 2]);
            dots[i / 2][i % 2] = first ? _mm256_add_epi32(dots[i / 2][i % 2], dot) : dot;
        }
    }
}

// For levels that take a signed byte: each group's products go straight to 32 bits.
OD_INLINE void signed_dots(__m256i dots[][2], const od_format *f, block_source s,
                           const int8_block *const a[], int rows) {
    OD_UNROLL
    for (int h = 0; h < 2; h++) {
        __m256i sums[INT8_ROWS] = {0};
        forget_loads();
        OD_UNROLL
        for (int group = 0; group < GROUPS; group++) {
            // maddubs wants one side unsigned, so the weight's sign moves to the activation.
            __m256i w = load_levels(s, f, group, h), size = _mm256_abs_epi8(w);
            __m256i scales = load_scales(s, f, group, h);
            OD_UNROLL
            for (int r = 0; r < rows; r++) {
                __m256i x = _mm256_sign_epi8(splat_word(a[r]->quants + group * GROUP), w);
                __m256i products = _mm256_madd_epi16(_mm256_maddubs_epi16(size, x), scales);
                sums[r] = settled(_mm256_add_epi32(sums[r], products));
            }
        }
        OD_UNROLL
        for (int r = 0; r < rows; r++) dots[r][h] = sums[r];
    }
}

OD_INLINE void block_dots(vp dots[], const od_format *f, block_source s,
                          const int8_block *const a[], int rows) {
    __m256i whole[INT8_ROWS][2];
    if (!is_signed(f)) {
        small_dots(whole, f, s, a, rows);
    } else {
        signed_dots(whole, f, s, a, rows);
    }
    OD_UNROLL
    for (int r = 0; r < rows; r++) {
        dots[r] = vp_of(_mm256_cvtepi32_ps(whole[r][0]), _mm256_cvtepi32_ps(whole[r][1]));
    }
}
