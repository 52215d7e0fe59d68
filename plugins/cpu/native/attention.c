// Paged attention with an online softmax. A chunk is some tokens and one KV head. Each tile of K
// and V is converted once for all of the chunk's queries: its tokens, by the heads of the group.
//
// Tiles start at fixed places within a page, and a query skips the cells that it does not see, so
// its result depends neither on its neighbours nor on where its pages lie.
#include <float.h>

#include "cache_blocks.h"
#include "float_product.h"

enum { TILE = 64, MAX_QUERIES = 96 };

typedef struct {
    int64_t tokens, kv_heads, group, width, value_width;
    int64_t padded_width, padded_value_width; // To whole vectors, and whole panels.
    int64_t chunk_tokens;
} sizes;

// The scratch of one thread.
typedef struct {
    float *keys;   // [TILE / PANEL][padded_width][PANEL]
    float *values; // [TILE][padded_value_width]
    float *q;      // [queries][padded_width], scaled
    float *mixed;  // [queries][padded_value_width], the sum of values by their powers
    float *total;  // [queries][LANES], the sum of powers
    float *top;    // [queries], the score that powers are relative to
    int64_t bytes;
} state;

static sizes sizes_of(const od_task *task) {
    const od_view *q = &task->in[0], *values = &task->tables[1].segments[0];
    sizes s = {.tokens = q->shape[1], .kv_heads = values->shape[2], .width = q->shape[3]};
    s.group = q->shape[2] / s.kv_heads;
    s.value_width = values->shape[3];
    s.padded_width = round_up(s.width, LANES);
    s.padded_value_width = round_up(s.value_width, PANEL);
    int64_t to_share = s.tokens * s.kv_heads / (task->threads * CHUNKS_PER_THREAD);
    s.chunk_tokens = clamp64(to_share, 1, min64(s.tokens, MAX_QUERIES / s.group));
    return s;
}

static float *carve(char *scratch, int64_t *used, int64_t floats) {
    int64_t start = *used;
    *used += round_up(floats * 4, CACHE_LINE);
    return scratch ? (float *)(scratch + start) : NULL;
}

static state state_in(char *scratch, const sizes *s) {
    int64_t queries = s->chunk_tokens * s->group;
    state w = {0};
    w.keys = carve(scratch, &w.bytes, TILE * s->padded_width);
    w.values = carve(scratch, &w.bytes, TILE * s->padded_value_width);
    w.q = carve(scratch, &w.bytes, queries * s->padded_width);
    w.mixed = carve(scratch, &w.bytes, queries * s->padded_value_width);
    w.total = carve(scratch, &w.bytes, queries * LANES);
    w.top = carve(scratch, &w.bytes, queries);
    return w;
}

static int64_t attention_chunks(const od_task *task) {
    sizes s = sizes_of(task);
    return ceil_div(s.tokens, s.chunk_tokens) * s.kv_heads;
}

static int64_t attention_scratch(const od_task *task) {
    sizes s = sizes_of(task);
    return state_in(NULL, &s).bytes;
}

static int64_t sequence_of(const od_task *task, int64_t token) {
    return entry_at(&task->in[2], token, 0);
}

// The positions within `bounds` that `token` sees, counted from the start of `bounds`.
static od_range seen_by(const od_task *task, int64_t token, od_range bounds) {
    return (od_range){max64(entry_at(&task->in[2], token, 1), bounds.start) - bounds.start,
                      min64(entry_at(&task->in[2], token, 2), bounds.stop) - bounds.start};
}

// The smallest range around all that `tokens` see within `bounds`, counted likewise.
static od_range seen_by_any(const od_task *task, od_range tokens, od_range bounds) {
    od_range all = {bounds.stop - bounds.start, 0};
    for (int64_t token = tokens.start; token < tokens.stop; token++) {
        od_range seen = seen_by(task, token, bounds);
        if (seen.start >= seen.stop) continue;
        all = (od_range){min64(all.start, seen.start), max64(all.stop, seen.stop)};
    }
    return all;
}

OD_INLINE od_row cell_row(const od_view *segment, int64_t cell, int64_t head) {
    char *data = segment->data + cell * segment->stride[1] + head * segment->stride[2];
    return (od_row){data, segment->stride[3], segment->shape[3]};
}

// Transposes the keys in `slots` of the tile at `cell` into panels, which it fills with copies.
OD_INLINE void load_keys_as(float *keys, const sizes *s, const od_view *segment, int64_t cell,
                            int64_t head, od_range slots, int type) {
    for (int64_t at = slots.start / PANEL * PANEL; at < round_up(slots.stop, PANEL); at += LANES) {
        float *panel = keys + at / PANEL * PANEL * s->padded_width + at % PANEL;
        od_row rows[LANES];
        for (int i = 0; i < LANES; i++) {
            rows[i] = cell_row(segment, cell + clamp64(at + i, slots.start, slots.stop - 1), head);
        }
        for (int64_t d = 0; d < s->width; d += LANES) {
            vf square[LANES];
            OD_UNROLL
            for (int i = 0; i < LANES; i++) square[i] = cache_load_as(rows[i], type, d);
            vf_transpose(square);
            OD_UNROLL
            for (int i = 0; i < LANES; i++) vf_store(panel + (d + i) * PANEL, square[i]);
        }
    }
}

OD_INLINE void load_values_as(float *values, const sizes *s, const od_view *segment, int64_t cell,
                              int64_t head, od_range slots, int type) {
    for (int64_t slot = slots.start; slot < slots.stop; slot++) {
        od_row row = cell_row(segment, cell + slot, head);
        for (int64_t d = 0; d < s->padded_value_width; d += LANES) {
            vf value = d < row.length ? cache_load_as(row, type, d) : vf_zero();
            vf_store(values + slot * s->padded_value_width + d, value);
        }
    }
}

// The usual types get copies of the loops of their own.
static void load_keys(float *keys, const sizes *s, const od_view *segment, int64_t cell,
                      int64_t head, od_range slots) {
    switch (segment->type) {
    case OD_f16: load_keys_as(keys, s, segment, cell, head, slots, OD_f16); break;
    case OD_q8_0: load_keys_as(keys, s, segment, cell, head, slots, OD_q8_0); break;
    case OD_q4_0: load_keys_as(keys, s, segment, cell, head, slots, OD_q4_0); break;
    default: load_keys_as(keys, s, segment, cell, head, slots, segment->type);
    }
}

static void load_values(float *values, const sizes *s, const od_view *segment, int64_t cell,
                        int64_t head, od_range slots) {
    switch (segment->type) {
    case OD_f16: load_values_as(values, s, segment, cell, head, slots, OD_f16); break;
    case OD_q8_0: load_values_as(values, s, segment, cell, head, slots, OD_q8_0); break;
    case OD_q4_0: load_values_as(values, s, segment, cell, head, slots, OD_q4_0); break;
    default: load_values_as(values, s, segment, cell, head, slots, segment->type);
    }
}

// False if the tile's page is out of range.
static bool load_tile(const od_task *task, const sizes *s, const state *w, int64_t cell,
                      int64_t head, od_range slots) {
    const od_view *keys = table_segment(&task->tables[0], &cell);
    if (!keys) return false;
    const od_view *values = task->tables[1].segments + (keys - task->tables[0].segments);
    load_keys(w->keys, s, keys, cell, head, slots);
    load_values(w->values, s, values, cell, head, slots);
    return true;
}

// Turns one query's scores in `slots` into powers, and rescales its sums if the top score rose.
static void soften(float *scores, od_range slots, float softcap, const sizes *s, const state *w,
                   int64_t query) {
    int64_t first = slots.start / LANES * LANES, last = round_up(slots.stop, LANES);
    for (int64_t i = first; softcap != 0 && i < last; i += LANES) {
        vf cap = vf_splat(softcap);
        vf_store(scores + i, vf_mul(cap, vf_tanh(vf_div(vf_load(scores + i), cap))));
    }
    for (int64_t i = first; i < slots.start; i++) scores[i] = -INFINITY;
    for (int64_t i = slots.stop; i < last; i++) scores[i] = -INFINITY;
    vf tops = vf_splat(w->top[query]), total = vf_load(w->total + query * LANES);
    for (int64_t i = first; i < last; i += LANES) tops = vf_max(tops, vf_load(scores + i));
    float top = vf_largest(tops);
    if (top > w->top[query]) {
        vf decay = vf_exp(vf_splat(w->top[query] - top));
        float *mixed = w->mixed + query * s->padded_value_width;
        for (int64_t d = 0; d < s->padded_value_width; d += LANES) {
            vf_store(mixed + d, vf_mul(vf_load(mixed + d), decay));
        }
        total = vf_mul(total, decay);
        w->top[query] = top;
    }
    for (int64_t i = first; i < last; i += LANES) {
        vf powers = vf_exp(vf_sub(vf_load(scores + i), vf_splat(top)));
        vf_store(scores + i, powers);
        total = vf_add(total, powers);
    }
    vf_store(w->total + query * LANES, total);
}

OD_INLINE od_matrix dense_rows(const float *first, int64_t row_stride, int64_t rows) {
    od_matrix matrix = {.stride = sizeof(float)};
    OD_UNROLL
    for (int r = 0; r < FLOAT_ROWS; r++) {
        matrix.rows[r] = (const char *)(first + min64(r, rows - 1) * row_stride);
    }
    return matrix;
}

// Folds `slots` of the loaded tile into `queries`, which all see just those.
static void attend(const od_task *task, const sizes *s, const state *w, od_range queries,
                   od_range slots) {
    for (int64_t query = queries.start; query < queries.stop; query += FLOAT_ROWS) {
        int64_t rows = min64(FLOAT_ROWS, queries.stop - query);
        float scores[FLOAT_ROWS][TILE];
        od_matrix q = dense_rows(w->q + query * s->padded_width, s->padded_width, rows);
        for (int64_t at = slots.start / PANEL * PANEL; at < slots.stop; at += PANEL) {
            float_product product = {.c = scores[0] + at,
                                     .c_stride = TILE,
                                     .a = q,
                                     .b = (char *)(w->keys + at * s->padded_width),
                                     .b_step = PANEL * 4,
                                     .k = s->width};
            multiply_floats(product, OD_f32, rows);
        }
        for (int64_t r = 0; r < rows; r++) soften(scores[r], slots, task->softcap, s, w, query + r);
        int64_t stride = s->padded_value_width;
        od_matrix powers = dense_rows(scores[0] + slots.start, TILE, rows);
        for (int64_t d = 0; d < stride; d += PANEL) {
            float_product product = {.c = w->mixed + query * stride + d,
                                     .c_stride = stride,
                                     .accumulate = true,
                                     .a = powers,
                                     .b = (char *)(w->values + slots.start * stride + d),
                                     .b_step = stride * 4,
                                     .k = slots.stop - slots.start};
            multiply_floats(product, OD_f32, rows);
        }
    }
}

// Folds the loaded tile, at positions `tile`, into `tokens`. Neighbours that see alike go together.
static void attend_tile(const od_task *task, const sizes *s, const state *w, od_range tokens,
                        od_range tile) {
    for (int64_t token = tokens.start, next; token < tokens.stop; token = next) {
        od_range slots = seen_by(task, token, tile);
        for (next = token + 1; next < tokens.stop; next++) {
            od_range other = seen_by(task, next, tile);
            if (other.start != slots.start || other.stop != slots.stop) break;
        }
        od_range queries = {(token - tokens.start) * s->group, (next - tokens.start) * s->group};
        if (slots.start < slots.stop) attend(task, s, w, queries, slots);
    }
}

// Walks the pages of the one sequence that `tokens` belong to, in the order of their positions.
static void attend_pages(const od_task *task, const sizes *s, const state *w, od_range tokens,
                         int64_t head) {
    const od_view *pages = &task->in[1];
    int64_t sequence = sequence_of(task, tokens.start), size = task->page_size;
    if (sequence < 0 || sequence >= pages->shape[2]) return;
    od_range seen = seen_by_any(task, tokens, (od_range){0, pages->shape[3] * size});
    for (int64_t at = seen.start; at < seen.stop;) {
        int64_t column = at / size, slot = at % size / TILE * TILE;
        od_range tile = {column * size + slot, column * size + min64(size, slot + TILE)};
        od_range slots = seen_by_any(task, tokens, tile);
        int64_t cell = entry_at(pages, sequence, column) * size + slot;
        if (slots.start < slots.stop && load_tile(task, s, w, cell, head, slots)) {
            attend_tile(task, s, w, tokens, tile);
        }
        at = tile.stop;
    }
}

static od_row query_row(const od_view *v, const sizes *s, int64_t token, int64_t head,
                        int64_t query) {
    return cell_row(v, token + query / s->group, head * s->group + query % s->group);
}

static void attend_sequence(const od_task *task, const sizes *s, const state *w, od_range tokens,
                            int64_t head) {
    int64_t queries = (tokens.stop - tokens.start) * s->group;
    for (int64_t query = 0; query < queries; query++) {
        od_row q = query_row(&task->in[0], s, tokens.start, head, query);
        for (int64_t d = 0; d < s->width; d += LANES) {
            vf_store(w->q + query * s->padded_width + d,
                     vf_mul(row_load(q, d), vf_splat(task->scale)));
        }
        w->top[query] = -FLT_MAX;
    }
    memset(w->mixed, 0, queries * s->padded_value_width * 4);
    memset(w->total, 0, queries * LANES * 4);
    attend_pages(task, s, w, tokens, head);
    for (int64_t query = 0; query < queries; query++) {
        od_row out = query_row(&task->out[0], s, tokens.start, head, query);
        float total = vf_total(vf_load(w->total + query * LANES));
        vf divisor = vf_splat(total == 0 ? 1 : total);
        for (int64_t d = 0; d < s->value_width; d += LANES) {
            row_store(out, d,
                      vf_div(vf_load(w->mixed + query * s->padded_value_width + d), divisor));
        }
    }
}

static void attention_run(const od_task *task, int64_t chunk, char *scratch) {
    sizes s = sizes_of(task);
    state w = state_in(scratch, &s);
    chunk = task->chunks - 1 - chunk; // Later tokens see more, so they start first.
    int64_t first = chunk / s.kv_heads * s.chunk_tokens;
    int64_t stop = min64(s.tokens, first + s.chunk_tokens);
    for (int64_t token = first, next; token < stop; token = next) {
        next = token + 1;
        while (next < stop && sequence_of(task, next) == sequence_of(task, token)) next++;
        attend_sequence(task, &s, &w, (od_range){token, next}, chunk % s.kv_heads);
    }
}
const od_kernel od_attention = {
    .chunks = attention_chunks, .scratch = attention_scratch, .run = attention_run};
