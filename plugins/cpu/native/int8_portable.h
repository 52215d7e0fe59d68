// Integer dot products in plain C.
#pragma once

#include "int8_product.h"

// The rows from which unpacking a panel once repays the cost, or NEVER.
OD_INLINE int64_t least_rows_to_widen(const od_format *f) {
    (void)f;
    return 2 * INT8_ROWS;
}

// Unpacks one block's planes.
static void widen_block(wide_block *wide, const od_format *f, const char *codes) {
    int8_t bytes[PANEL][BLOCK];
    const od_format format = *f; // A copy, which the stores below cannot alias.
    for (int group = 0; group < GROUPS; group++) {
        for (int lane = 0; lane < PANEL; lane++) {
            uint32_t four = read_group(codes + lane * GROUP, &format, group);
            memcpy(&bytes[lane][group * GROUP], &four, GROUP);
        }
    }
    for (int lane = 0; lane < PANEL; lane++) {
        int8_t *row = bytes[lane];
        for (int i = 0; format.levels && i < BLOCK; i++) row[i] = format.levels[row[i]];
        for (int i = 0; i < BLOCK; i++) wide->levels[lane][i] = (int16_t)(row[i] - format.zero);
    }
}

OD_INLINE int32_t dot(const int16_t *w, const int16_t *x, int count) {
    int32_t sum = 0;
    OD_KEEP_LOOP
    for (int i = 0; i < count; i++) sum += w[i] * x[i];
    return sum;
}

OD_INLINE int scale_at(block_source s, const od_format *f, int span, int lane) {
    int8_t byte = (int8_t)s.scales[span * PANEL + lane];
    return f->nibble_scales ? byte & 0xF : byte;
}

// dots[r][0:16] = the sum over one block of a[r]'s quant * its span's scale * (level - zero).
static void block_dots(vf dots[][2], const od_format *f, block_source s,
                       const int8_block *const a[], int rows) {
    wide_block own;
    if (!s.is_wide) widen_block(&own, f, s.codes);
    const wide_block *wide = s.is_wide ? s.wide : &own;
    bool scaled = f->size != BLOCK;
    for (int r = 0; r < rows; r++) {
        int16_t x[BLOCK];
        for (int i = 0; i < BLOCK; i++) x[i] = a[r]->quants[i];
        for (int lane = 0; lane < PANEL; lane++) {
            const int16_t *w = wide->levels[lane];
            int32_t sum;
            if (f->span == BLOCK) {
                sum = dot(w, x, BLOCK) * (scaled ? scale_at(s, f, 0, lane) : 1);
            } else {
                sum = dot(w, x, HALF_BLOCK) * scale_at(s, f, 0, lane) +
                      dot(w + HALF_BLOCK, x + HALF_BLOCK, HALF_BLOCK) * scale_at(s, f, 1, lane);
            }
            dots[r][lane / LANES].lane[lane % LANES] = (float)sum;
        }
    }
}

// Sets `half_pairs` from the quants.
OD_INLINE void sum_pairs(int8_block *a) {
    memset(a->half_pairs, 0, sizeof a->half_pairs);
    for (int i = 0; i < BLOCK; i++) a->half_pairs[i / HALF_BLOCK][i % GROUP / 2] += a->quants[i];
}
