// Integer dot products with Arm's sdot. int8_portable.h documents the functions.
//
// A word of a panel is four vectors. Both sides are signed, so levels have their zero taken out.
#pragma once

#include "int8_matmul.h"

enum { QUARTERS = 4, QUARTER_BYTES = WORD_BYTES / QUARTERS };

// One group's bits of a plane, for four rows, moved to bit `to` of each byte.
OD_INLINE uint8x16_t load_fields(const char *plane, int bits, int group, int to) {
    uint8x16_t x = vld1q_u8((const uint8_t *)plane + group_offset(bits, group));
    if (bits == 8) return x;
    x = vshlq_u8(x, vdupq_n_s8((int8_t)(to - group_shift(bits, group))));
    return vandq_u8(x, vdupq_n_u8((uint8_t)(field_mask(bits) << to)));
}

OD_INLINE int8x16_t load_levels(block_source s, const od_format *f, int group, int quarter) {
    if (s.is_wide) return vld1q_s8((const int8_t *)s.wide->levels[group] + quarter * QUARTER_BYTES);
    const char *low = s.codes + quarter * QUARTER_BYTES, *high = low + f->low_bits * WORD_BYTES;
    uint8x16_t x = load_fields(low, f->low_bits, group, 0);
    if (f->high_bits) x = vorrq_u8(x, load_fields(high, f->high_bits, group, f->low_bits));
    int8x16_t levels = f->levels ? vqtbl1q_s8(vld1q_s8(f->levels), x) : vreinterpretq_s8_u8(x);
    return vsubq_s8(levels, vdupq_n_s8((int8_t)f->zero));
}

OD_INLINE void widen_block(wide_block *wide, const od_format *f, const char *codes) {
    for (int quarter = 0; quarter < QUARTERS; quarter++) {
        OD_UNROLL
        for (int group = 0; group < GROUPS; group++) {
            vst1q_s8((int8_t *)wide->levels[group] + quarter * QUARTER_BYTES,
                     load_levels((block_source){.codes = codes}, f, group, quarter));
        }
    }
}

OD_INLINE int32x4_t load_scales(block_source s, const od_format *f, int half, int quarter) {
    int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(load_i32(scales_of(s, f, half) + 4 * quarter)));
    return vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
}

// Adds the products of half a block: four groups of weights, each by one word of `x`.
OD_INLINE int32x4_t add_half(int32x4_t sum, const int8x16_t w[4], int8x16_t x) {
    sum = vdotq_laneq_s32(sum, w[0], x, 0);
    sum = vdotq_laneq_s32(sum, w[1], x, 1);
    sum = vdotq_laneq_s32(sum, w[2], x, 2);
    return vdotq_laneq_s32(sum, w[3], x, 3);
}

OD_INLINE void block_dots(vp dots[], const od_format *f, block_source s,
                          const int8_block *const a[], int rows) {
    float32x4_t parts[INT8_ROWS][QUARTERS];
    OD_UNROLL
    for (int quarter = 0; quarter < QUARTERS; quarter++) {
        int8x16_t w[GROUPS];
        OD_UNROLL
        for (int group = 0; group < GROUPS; group++) w[group] = load_levels(s, f, group, quarter);
        OD_UNROLL
        for (int r = 0; r < rows; r++) {
            const int8x16_t later = vld1q_s8(a[r]->quants + HALF_BLOCK);
            int32x4_t dot = add_half(vdupq_n_s32(0), w, vld1q_s8(a[r]->quants));
            if (f->span == BLOCK) dot = add_half(dot, w + GROUPS / 2, later);
            if (span_count(f)) dot = vmulq_s32(dot, load_scales(s, f, 0, quarter));
            if (f->span == HALF_BLOCK) {
                int32x4_t second = add_half(vdupq_n_s32(0), w + GROUPS / 2, later);
                dot = vmlaq_s32(dot, second, load_scales(s, f, 1, quarter));
            }
            parts[r][quarter] = vcvtq_f32_s32(dot);
        }
    }
    OD_UNROLL
    for (int r = 0; r < rows; r++) {
        dots[r] = vp_of((vf){parts[r][0], parts[r][1]}, (vf){parts[r][2], parts[r][3]});
    }
}
