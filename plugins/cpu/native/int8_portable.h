// Integer dot products in plain C.
#pragma once

#include "int8_matmul.h"

OD_INLINE void widen_block_as(wide_block *wide, const od_format *f, const char *codes) {
    int8_t bytes[PANEL][BLOCK];
    for (int lane = 0; lane < PANEL; lane++) {
        OD_UNROLL
        for (int group = 0; group < GROUPS; group++) {
            uint32_t four = read_group(codes + lane * GROUP, f, group);
            memcpy(&bytes[lane][group * GROUP], &four, GROUP);
        }
    }
    for (int lane = 0; lane < PANEL; lane++) {
        for (int i = 0; i < BLOCK; i++) {
            int8_t code = bytes[lane][i];
            wide->levels[lane][i] = (int16_t)((f->levels ? f->levels[code] : code) - f->zero);
        }
    }
}

#define OD_WIDEN(name)                                                                             \
    case OD_##name: widen_block_as(wide, &FORMATS[OD_##name], codes); break;

// Unpacks one block's planes.
static void widen_block(wide_block *wide, const od_format *f, const char *codes) {
    switch (f - FORMATS) { OD_BLOCK_TYPES(OD_WIDEN) OD_WIDEN(expanded) }
}

// GCC makes vectors of the longer loop and then unrolls it, but would unroll the shorter one first.
OD_INLINE int32_t dot(const int16_t *w, const int16_t *x, int count) {
    int32_t sum = 0;
    if (count == BLOCK) {
        for (int i = 0; i < BLOCK; i++) sum += w[i] * x[i];
    } else {
        OD_KEEP_LOOP
        for (int i = 0; i < HALF_BLOCK; i++) sum += w[i] * x[i];
    }
    return sum;
}

OD_INLINE vp row_dots(block_source s, const int8_block *a, int spans) {
    int16_t x[BLOCK];
    float dots[PANEL];
    for (int i = 0; i < BLOCK; i++) x[i] = a->quants[i];
    for (int lane = 0; lane < PANEL; lane++) {
        const int16_t *w = s.wide->levels[lane];
        int32_t sum = spans == 0 ? dot(w, x, BLOCK) : 0;
        for (int span = 0, size = spans ? BLOCK / spans : 0; span < spans; span++) {
            sum +=
                dot(w + span * size, x + span * size, size) * (int8_t)s.scales[span * PANEL + lane];
        }
        dots[lane] = (float)sum;
    }
    return vp_load(dots);
}

// dots[r][0:16] = the sum over one block of a[r]'s quant * its span's scale * (level - zero).
static void block_dots(vp dots[], const od_format *f, block_source s, const int8_block *const a[],
                       int rows) {
    wide_block own;
    if (!s.is_wide) {
        widen_block(&own, f, s.codes);
        s.wide = &own;
    }
    for (int r = 0; r < rows; r++) {
        if (!span_count(f)) {
            dots[r] = row_dots(s, a[r], 0);
        } else if (f->span == BLOCK) {
            dots[r] = row_dots(s, a[r], 1);
        } else {
            dots[r] = row_dots(s, a[r], 2);
        }
    }
}
