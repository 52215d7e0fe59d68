#include "cache_tiles.h"

#include "cache_blocks.h"
#include "panel_vector.h"

// Dense rows of whole vectors, which is how a model's cache has them, need no checks.
OD_INLINE vf load_as(od_row row, int type, bool dense, int64_t at) {
    if (dense) return vf_load_plain(row.data + at * plain_size(type), type);
    return at < row.length ? cache_load_as(row, type, at) : vf_zero();
}

OD_INLINE void load_keys_as(float *keys, int64_t padded_width, cache_tile t, lookahead *ahead,
                            int type, bool dense) {
    lookahead next = *ahead;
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
            look_ahead(&next, sizeof square, 1, SECOND_LEVEL);
            OD_UNROLL
            for (int i = 0; i < LANES; i++) square[i] = load_as(rows[i], type, dense, d);
            vf_transpose(square);
            OD_UNROLL
            for (int i = 0; i < LANES; i++) vf_store(panel + (d + i) * PANEL, square[i]);
        }
    }
    *ahead = next;
}

#ifdef OD_AVX2

// Transposes eight by eight f16 values, within each half of the vectors.
OD_INLINE void transpose_f16(__m256i x[LANES]) {
    OD_UNROLL
    for (int round = 0; round < 3; round++) {
        __m256i mixed[LANES];
        OD_UNROLL
        for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = _mm256_unpacklo_epi16(x[i], x[i + LANES / 2]);
            mixed[2 * i + 1] = _mm256_unpackhi_epi16(x[i], x[i + LANES / 2]);
        }
        OD_UNROLL
        for (int i = 0; i < LANES; i++) x[i] = mixed[i];
    }
}

// As load_keys_as, for a whole tile that stays f16. That takes half the shuffles and stores.
static void load_f16_keys(char *keys, int64_t width, cache_tile t, lookahead *ahead) {
    const int64_t step = t.segment->stride[1];
    lookahead next = *ahead;
    for (int64_t at = 0; at < TILE; at += PANEL) {
        const char *from = row_in(t.segment, t.cell + at, t.head).data;
        for (int64_t d = 0; d < width; d += LANES, from += 2 * LANES) {
            __m256i x[LANES];
            look_ahead(&next, sizeof x, 1, SECOND_LEVEL);
            OD_UNROLL
            for (int i = 0; i < LANES; i++) {
                x[i] = _mm256_set_m128i(load_16_bytes(from + (LANES + i) * step),
                                        load_16_bytes(from + i * step));
            }
            transpose_f16(x);
            OD_UNROLL
            for (int i = 0; i < LANES; i++, keys += sizeof *x)
                _mm256_storeu_si256((void *)keys, x[i]);
        }
    }
    *ahead = next;
}

#endif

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

static bool is_dense_f16(const od_view *v, int64_t padded_width) {
    return v->type == OD_f16 && v->stride[3] == 2 && v->shape[3] == padded_width;
}

// Calls a copy of `loop` that is specialized for the tile's type, if that is a usual one.
#define OD_BY_TYPE(loop, ...)                                                                      \
    (is_dense_f16(t.segment, padded_width) ? loop(__VA_ARGS__, OD_f16, true)                       \
     : t.segment->type == OD_q8_0          ? loop(__VA_ARGS__, OD_q8_0, false)                     \
     : t.segment->type == OD_q4_0          ? loop(__VA_ARGS__, OD_q4_0, false)                     \
                                           : loop(__VA_ARGS__, t.segment->type, false))

panel_run load_keys(float *keys, int64_t padded_width, cache_tile t, lookahead *ahead) {
#ifdef OD_AVX2
    if (t.for_one_pass && t.slots.stop - t.slots.start == TILE &&
        is_dense_f16(t.segment, padded_width)) {
        ahead->pace =
            (uintptr_t)min64(CACHE_LINE, 2 * (int64_t)ahead->pace); // The loops read half as much.
        load_f16_keys((char *)keys, padded_width, t, ahead);
        return (panel_run){(char *)keys, 2 * PANEL, 2 * PANEL * padded_width, TILE / PANEL, OD_f16};
    }
#endif
    OD_BY_TYPE(load_keys_as, keys, padded_width, t, ahead);
    return (panel_run){(char *)keys, 4 * PANEL, 4 * PANEL * padded_width, TILE / PANEL, OD_f32};
}

panel_run load_values(float *values, int64_t padded_width, cache_tile t) {
    const int64_t count = padded_width / PANEL;
    if (t.for_one_pass && is_dense_f16(t.segment, padded_width)) {
        od_row first = row_in(t.segment, t.cell, t.head);
        return (panel_run){first.data, t.segment->stride[1], 2 * PANEL, count, OD_f16};
    }
    OD_BY_TYPE(load_values_as, values, padded_width, t);
    return (panel_run){(char *)values, 4 * PANEL, 4 * PANEL * TILE, count, OD_f32};
}
