// Integer dot products on AVX-512 VNNI. int8_portable.h documents the functions.
//
// A word of a panel is one vector. dpbusd multiplies unsigned bytes by signed ones and adds each
// four into 32 bits, so nothing saturates. Weights that may be negative get a bias.
#pragma once

#include "int8_matmul.h"

OD_INLINE bool is_biased(const od_format *f) { return f->zero || is_signed(f); }
OD_INLINE __m512i splat_word(const void *p) { return _mm512_set1_epi32(load_i32(p)); }

// One instruction, in the register of `sum`. GCC would load the quants apart, and move sums about.
OD_INLINE void add_products(__m512i *sum, __m512i w, const int8_t *quants) {
#ifdef OD_AVX2_ASSEMBLY
    __asm__ volatile("vpdpbusd %2%{1to16%}, %1, %0"
                     : "+v"(*sum)
                     : "v"(w), "m"(*(const int8_t (*)[GROUP])quants));
#else
    *sum = _mm512_dpbusd_epi32(*sum, w, splat_word(quants));
#endif
}

// One group's bits of a plane, moved to bit `to` of each byte.
OD_INLINE __m512i load_fields(const char *plane, int bits, int group, int to) {
    __m512i x = _mm512_loadu_si512(plane + group_offset(bits, group));
    int from = group_shift(bits, group);
    if (from > to) x = _mm512_srli_epi32(x, from - to);
    if (from < to) x = _mm512_slli_epi32(x, to - from);
    return bits == 8 ? x : _mm512_and_si512(x, _mm512_set1_epi32((int)(field_mask(bits) << to)));
}

OD_INLINE __m512i load_levels(block_source s, const od_format *f, int group) {
    if (s.is_wide) return _mm512_loadu_si512(s.wide->levels[group]);
    __m512i x = load_fields(s.codes, f->low_bits, group, 0);
    if (f->high_bits) {
        const char *high = s.codes + f->low_bits * WORD_BYTES;
        x = _mm512_or_si512(x, load_fields(high, f->high_bits, group, f->low_bits));
    }
    if (f->levels) x = _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_16_bytes(f->levels)), x);
    return is_biased(f) ? _mm512_add_epi8(x, _mm512_set1_epi8((char)(BIAS - f->zero))) : x;
}

OD_INLINE void widen_block(wide_block *wide, const od_format *f, const char *codes) {
    OD_UNROLL
    for (int group = 0; group < GROUPS; group++) {
        _mm512_storeu_si512(wide->levels[group],
                            load_levels((block_source){.codes = codes}, f, group));
    }
}

// The sum of the products in span 0 or 1 of the block, for each row, with the span's scale.
OD_INLINE void span_dots(__m512i sums[], const od_format *f, block_source s,
                         const int8_block *const a[], int rows, int span) {
    const int groups = f->span / GROUP;
    OD_UNROLL
    for (int r = 0; r < rows; r++) {
        const int32_t *start = f->span == BLOCK ? &a[r]->start : &a[r]->half_starts[span];
        sums[r] = is_biased(f) ? splat_word(start) : _mm512_setzero_si512();
    }
    OD_UNROLL
    for (int i = 0; i < groups; i++) {
        const int group = span * groups + i;
        __m512i w = load_levels(s, f, group);
        OD_UNROLL
        for (int r = 0; r < rows; r++) {
            add_products(&sums[r], w, a[r]->quants + group * GROUP);
        }
    }
    if (!span_count(f)) return;
    __m512i scales = _mm512_cvtepi8_epi32(load_16_bytes(scales_of(s, f, span)));
    OD_UNROLL
    for (int r = 0; r < rows; r++) sums[r] = _mm512_mullo_epi32(sums[r], scales);
}

OD_INLINE void block_dots(vp dots[], const od_format *f, block_source s,
                          const int8_block *const a[], int rows) {
    __m512i first[INT8_ROWS], second[INT8_ROWS];
    span_dots(first, f, s, a, rows, 0);
    if (f->span == HALF_BLOCK) span_dots(second, f, s, a, rows, 1);
    OD_UNROLL
    for (int r = 0; r < rows; r++) {
        dots[r] =
            _mm512_cvtepi32_ps(f->span == BLOCK ? first[r] : _mm512_add_epi32(first[r], second[r]));
    }
}
