// Integer dot products on AVX-512 VNNI. int8_portable.h documents the functions.
//
// A word of a panel is one vector. dpbusd multiplies unsigned bytes by signed ones and adds each
// four into 32 bits, so nothing saturates. Signed levels are made unsigned by a zero of 128.
#pragma once

#include "int8_product.h"

enum { SIGN_BIT = 0x80 };

OD_INLINE int unsigned_zero(const od_format *f) { return f->zero + (is_signed(f) ? SIGN_BIT : 0); }
OD_INLINE __m512i splat_word(const void *p) { return _mm512_set1_epi32(load_i32(p)); }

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
    return is_signed(f) ? _mm512_xor_si512(x, _mm512_set1_epi8((char)SIGN_BIT)) : x;
}

OD_INLINE void widen_block(wide_block *wide, const od_format *f, const char *codes) {
    OD_UNROLL
    for (int group = 0; group < GROUPS; group++) {
        _mm512_storeu_si512(wide->levels[group],
                            load_levels((block_source){.codes = codes}, f, group));
    }
}

// Each half of the block has sums of its own, which doubles the additions that are under way.
OD_INLINE void block_dots(vp dots[], const od_format *f, block_source s,
                          const int8_block *const a[], int rows) {
    const __m512i minus_zero = _mm512_set1_epi16((short)-unsigned_zero(f));
    __m512i sums[2][INT8_ROWS];
    OD_UNROLL
    for (int i = 0; i < 2 * rows; i++) {
        sums[i % 2][i / 2] =
            unsigned_zero(f)
                ? _mm512_madd_epi16(splat_word(a[i / 2]->half_pairs[i % 2]), minus_zero)
                : _mm512_setzero_si512();
    }
    OD_UNROLL
    for (int group = 0; group < GROUPS; group++) {
        __m512i w = load_levels(s, f, group), *half = sums[group / (GROUPS / 2)];
        OD_UNROLL
        for (int r = 0; r < rows; r++) {
            half[r] = _mm512_dpbusd_epi32(half[r], w, splat_word(a[r]->quants + group * GROUP));
        }
    }
    __m512i scales[2];
    OD_UNROLL
    for (int half = 0; half < 2; half++) {
        scales[half] = span_count(f) ? _mm512_cvtepi8_epi32(load_16_bytes(scales_of(s, f, half)))
                                     : _mm512_set1_epi32(1);
    }
    OD_UNROLL
    for (int r = 0; r < rows; r++) {
        __m512i dot = f->span == BLOCK
                          ? _mm512_mullo_epi32(_mm512_add_epi32(sums[0][r], sums[1][r]), scales[0])
                          : _mm512_add_epi32(_mm512_mullo_epi32(sums[0][r], scales[0]),
                                             _mm512_mullo_epi32(sums[1][r], scales[1]));
        dots[r] = _mm512_cvtepi32_ps(dot);
    }
}
