#include "cache_tiles.h"

#include "cache_blocks.h"
#include "panel_vector.h"

// Dense rows of whole vectors, which is how a model's cache has them, need no checks.
OD_INLINE vf load_as(od_row row, int type, bool dense, int64_t at) {
    if (dense) return vf_load_plain(row.data + at * plain_size(type), type);
    return at < row.length ? cache_load_as(row, type, at) : vf_zero();
}

OD_INLINE void load_keys_as(float *keys, int64_t padded_width, cache_tile t, int type, bool dense) {
    for (int64_t at = t.slots.start / PANEL * PANEL; at < round_up(t.slots.stop, PANEL);
         at += LANES) {
        float *panel = keys + at / PANEL * PANEL * padded_width + at % PANEL;
        od_row rows[LANES];
        OD_UNROLL
        for (int i = 0; i < LANES; i++) {
            int64_t slot = clamp64(at + i, t.slots.start, t.slots.stop - 1);
            rows[i] = row_in(t.segment, t.cell + slot, t.head);
        }
        for (int64_t d = 0; d < padded_width; d += LANES) {
            vf square[LANES];
            OD_UNROLL
            for (int i = 0; i < LANES; i++) square[i] = load_as(rows[i], type, dense, d);
            vf_transpose(square);
            OD_UNROLL
            for (int i = 0; i < LANES; i++) vf_store(panel + (d + i) * PANEL, square[i]);
        }
    }
}

OD_INLINE void load_values_as(float *values, int64_t padded_width, cache_tile t, int type,
                              bool dense) {
    for (int64_t slot = t.slots.start; slot < t.slots.stop; slot++) {
        od_row row = row_in(t.segment, t.cell + slot, t.head);
        for (int64_t d = 0; d < padded_width; d += PANEL) {
            vp_store(values + d * TILE + slot * PANEL,
                     vp_of(load_as(row, type, dense, d), load_as(row, type, dense, d + LANES)));
        }
    }
}

// The usual types get copies of the loops of their own.
#define OD_LOADER(name)                                                                            \
    void name(float *to, int64_t padded_width, cache_tile t) {                                     \
        const od_view *v = t.segment;                                                              \
        if (v->type == OD_f16 && v->stride[3] == 2 && v->shape[3] == padded_width) {               \
            name##_as(to, padded_width, t, OD_f16, true);                                          \
        } else if (v->type == OD_q8_0) {                                                           \
            name##_as(to, padded_width, t, OD_q8_0, false);                                        \
        } else if (v->type == OD_q4_0) {                                                           \
            name##_as(to, padded_width, t, OD_q4_0, false);                                        \
        } else {                                                                                   \
            name##_as(to, padded_width, t, v->type, false);                                        \
        }                                                                                          \
    }
OD_LOADER(load_keys)
OD_LOADER(load_values)
