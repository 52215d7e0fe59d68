// Paged attention. Each tile of K and V is converted once for some tokens, by the heads of a group.
//
// A tile gives each query a partial result of its own, and a query merges these in the order of
// their positions. Tiles start at fixed places within a page, and a query skips the cells that it
// does not see. So its result depends neither on its neighbours, nor on where its pages lie, nor on
// who computes which tile: where the queries are too few to share out, `attend_tiles` comes first,
// shares out the tiles, and leaves only the merging.
#include <float.h>

#include "cache_tiles.h"
#include "float_matmul.h"

enum {
    MAX_QUERIES = 96,
    // Sharing out tiles pays only for many. So that its memory is bounded, it goes in rounds.
    FEWEST_SHARED_TILES = 8,
    MAX_ROUND_BYTES = 1 << 20,
};

// A partial result is the sum of the values, each weighted by exp(score - top), and then these.
enum {
    TOTAL = 0,   // A vector, whose lanes add up to the sum of the weights.
    TOP = LANES, // The top score, which the weights are relative to.
    PARTIAL_TAIL = 2 * LANES,
};

typedef struct {
    int64_t tokens, kv_heads, group, width, value_width;
    int64_t padded_width, padded_value_width; // Padded to whole vectors, and to whole panels.
    int64_t partial;                          // The number of floats in a partial result.
    int64_t page_tiles, table_tiles, round_tiles;
    int64_t chunk_tokens, shared_bytes;
} sizes;

// One thread's work on `tokens`, which belong to one sequence, for one KV head.
typedef struct {
    const od_task *task;
    sizes s;
    od_range tokens;
    int64_t head;
    float *keys, *values; // Room for the tile.
    float *q;             // [queries][padded_width], scaled
    float *merged;        // [queries][partial]
    float *fresh;         // [FLOAT_ROWS][partial]
    panel_run key_panels, value_panels;
    lookahead next_keys, next_values;
    int64_t bytes;
} job;

static sizes sizes_of(const od_task *task) {
    const od_view *q = &task->in[0], *values = &task->tables[1].segments[0];
    sizes s = {.tokens = q->shape[1], .kv_heads = values->shape[2], .width = q->shape[3]};
    s.group = q->shape[2] / s.kv_heads;
    s.value_width = values->shape[3];
    s.padded_width = round_up(s.width, LANES);
    s.padded_value_width = round_up(s.value_width, PANEL);
    s.partial = s.padded_value_width + PARTIAL_TAIL;
    s.page_tiles = ceil_div(task->page_size, TILE);
    s.table_tiles = task->in[1].shape[3] * s.page_tiles;
    int64_t chunks = task->threads * CHUNKS_PER_THREAD, queries = s.tokens * s.group;
    int64_t tile_bytes = s.kv_heads * queries * s.partial * (int64_t)sizeof(float);
    s.round_tiles = min64(s.table_tiles, MAX_ROUND_BYTES / tile_bytes - 1);
    if (task->threads > 1 && s.kv_heads < chunks && queries <= MAX_QUERIES / 2 &&
        s.round_tiles >= FEWEST_SHARED_TILES) {
        s.shared_bytes = (s.round_tiles + 1) * tile_bytes;
    }
    int64_t to_share = s.shared_bytes ? s.tokens : s.tokens * s.kv_heads / chunks;
    s.chunk_tokens = clamp64(to_share, 1, min64(s.tokens, MAX_QUERIES / s.group));
    return s;
}

static float *carve(char *scratch, int64_t *used, int64_t floats) {
    int64_t start = *used;
    *used += round_up(floats * 4, CACHE_LINE);
    return scratch ? (float *)(scratch + start) : NULL;
}

static job job_in(char *scratch, const od_task *task) {
    job j = {task, .s = sizes_of(task)};
    int64_t queries = j.s.chunk_tokens * j.s.group;
    j.keys = carve(scratch, &j.bytes, TILE * j.s.padded_width);
    j.values = carve(scratch, &j.bytes, TILE * j.s.padded_value_width);
    j.q = carve(scratch, &j.bytes, queries * j.s.padded_width);
    j.merged = carve(scratch, &j.bytes, queries * j.s.partial);
    j.fresh = carve(scratch, &j.bytes, FLOAT_ROWS * j.s.partial);
    return j;
}

// The job's partial results, by query, of a round's tile. After the last are the merged ones.
static float *shared_partials(const job *j, int64_t place) {
    const sizes *s = &j->s;
    int64_t token = (j->head * (s->round_tiles + 1) + place) * s->tokens + j->tokens.start;
    return (float *)j->task->prepared + token * s->group * s->partial;
}

static float *shared_partial(const job *j, int64_t tile, int64_t query) {
    return shared_partials(j, tile % j->s.round_tiles) + query * j->s.partial;
}

static int64_t sequence_of(const od_task *task, int64_t token) {
    return entry_at(&task->in[2], token, 0);
}

// Moves on to the next tokens that belong to one sequence, if there are any before `stop`.
static bool next_sequence(job *j, int64_t stop) {
    int64_t first = j->tokens.start = j->tokens.stop;
    while (j->tokens.stop < stop &&
           sequence_of(j->task, j->tokens.stop) == sequence_of(j->task, first)) {
        j->tokens.stop++;
    }
    return first < stop;
}

// The positions within `bounds` that `token` sees, counted from the start of `bounds`.
static od_range seen_by(const od_task *task, int64_t token, od_range bounds) {
    return (od_range){max64(entry_at(&task->in[2], token, 1), bounds.start) - bounds.start,
                      min64(entry_at(&task->in[2], token, 2), bounds.stop) - bounds.start};
}

// The smallest range around all that the job's tokens see within `bounds`, counted likewise.
static od_range seen_by_any(const job *j, od_range bounds) {
    od_range all = {bounds.stop - bounds.start, 0};
    for (int64_t token = j->tokens.start; token < j->tokens.stop; token++) {
        od_range seen = seen_by(j->task, token, bounds);
        if (seen.start >= seen.stop) continue;
        all = (od_range){min64(all.start, seen.start), max64(all.stop, seen.stop)};
    }
    return all;
}

// Tiles are numbered along a row of the page table.
static int64_t tile_at(const job *j, int64_t position) {
    int64_t size = j->task->page_size;
    return position / size * j->s.page_tiles + position % size / TILE;
}

static od_range positions_of(const job *j, int64_t tile) {
    int64_t size = j->task->page_size, page = tile / j->s.page_tiles * size;
    int64_t slot = tile % j->s.page_tiles * TILE;
    return (od_range){page + slot, page + min64(size, slot + TILE)};
}

// The tiles that the job's tokens see within the task's round.
static od_range tiles_seen(const job *j) {
    const od_view *pages = &j->task->in[1];
    int64_t sequence = sequence_of(j->task, j->tokens.start);
    od_range seen = seen_by_any(j, (od_range){0, pages->shape[3] * j->task->page_size});
    if (sequence < 0 || sequence >= pages->shape[2] || seen.start >= seen.stop) {
        return (od_range){0, 0};
    }
    int64_t count = j->s.shared_bytes ? j->s.round_tiles : j->s.table_tiles;
    int64_t first = j->task->round * count;
    return (od_range){clamp64(tile_at(j, seen.start), first, first + count),
                      clamp64(tile_at(j, seen.stop - 1) + 1, first, first + count)};
}

// Finds a tile in the table of keys or of values. It has no segment if its page is out of range.
static cache_tile find_tile(const job *j, int table, int64_t tile) {
    const od_task *task = j->task;
    int64_t page =
        entry_at(&task->in[1], sequence_of(task, j->tokens.start), tile / j->s.page_tiles);
    cache_tile t = {.cell = page * task->page_size + tile % j->s.page_tiles * TILE,
                    .head = j->head};
    t.segment = table_segment(&task->tables[table], &t.cell);
    return t;
}

// Prefetches tile `t`, if its rows are adjacent, during loops that between them read `bytes` for
// each slot of a tile.
static lookahead ahead_to(cache_tile t, int64_t bytes) {
    if (!t.segment || !bytes) return (lookahead){0};
    int64_t pace = min64(CACHE_LINE, ceil_div(t.segment->stride[1] * CACHE_LINE, bytes));
    return (lookahead){(uintptr_t)row_in(t.segment, t.cell, t.head).data, (uintptr_t)pace, 0};
}

// Turns one query's scores in `slots` into softmax weights, and writes their TOTAL and TOP to
// `tail`.
OD_INLINE void softmax_weights(float *scores, od_range slots, float softcap, float *tail) {
    int64_t first = slots.start / LANES * LANES, last = round_up(slots.stop, LANES);
    for (int64_t i = first; softcap != 0 && i < last; i += LANES) {
        vf cap = vf_splat(softcap);
        vf_store(scores + i, vf_mul(cap, vf_tanh(vf_div(vf_load(scores + i), cap))));
    }
    for (int64_t i = first; i < slots.start; i++) scores[i] = -INFINITY;
    for (int64_t i = slots.stop; i < last; i++) scores[i] = -INFINITY;
    vf tops = vf_splat(-FLT_MAX), total = vf_zero();
    for (int64_t i = first; i < last; i += LANES) tops = vf_max(tops, vf_load(scores + i));
    float top = tail[TOP] = vf_largest(tops);
    for (int64_t i = first; i < last; i += LANES) {
        vf powers = vf_decay(vf_sub(vf_splat(top), vf_load(scores + i)));
        vf_store(scores + i, powers);
        total = vf_add(total, powers);
    }
    vf_store(tail + TOTAL, total);
}

OD_INLINE void merge(float *into, const float *partial, const sizes *s) {
    float *top = into + s->padded_value_width + TOP, other = partial[s->padded_value_width + TOP];
    vf rise = vf_splat(other - *top), decay = vf_decay(vf_abs(rise)), one = vf_splat(1);
    vf of_old = vf_if_less(vf_zero(), rise, decay, one);
    vf of_new = vf_if_less(vf_zero(), rise, one, decay);
    for (int64_t d = 0; d < s->padded_value_width + TOP; d += LANES) {
        vf_store(into + d, vf_fma(vf_load(partial + d), of_new, vf_mul(vf_load(into + d), of_old)));
    }
    *top = other > *top ? other : *top;
}

// Dense rows that lie `stride` floats apart.
typedef struct {
    float *first;
    int64_t stride, count;
} series;

// c[r][16 p : 16 p + 16] = a[r][0:k] . panel p.
// Few rows take two panels at once, or each sum would wait for its last term.
OD_INLINE void multiply_rows(series c, series a, panel_run b, int64_t k, lookahead *ahead) {
    const int64_t bytes = k * PANEL * plain_size(b.type);
    float *c_rows[FLOAT_ROWS];
    const char *a_rows[FLOAT_ROWS];
    OD_UNROLL
    for (int r = 0; r < FLOAT_ROWS; r++) {
        bool second = r >= a.count;
        c_rows[r] = c.first + min64(r - second * a.count, a.count - 1) * c.stride + second * PANEL;
        a_rows[r] = (const char *)(a.first + min64(r, a.count - 1) * a.stride);
    }
    ahead->apart = advance_for(ahead, bytes);
    for (int64_t i = 0, streams; i < b.count; i += streams) {
        streams = 2 * a.count <= FLOAT_ROWS && i + 1 < b.count && b.apart ? 2 : 1;
        float_matmul p = {c_rows, false,  a_rows, b.first + i * b.apart,
                          4,      b.step, k,      (streams - 1) * b.apart,
                          *ahead, true};
        multiply_floats(p, b.type, a.count);
        pass_over(ahead, streams * bytes);
        OD_UNROLL
        for (int r = 0; r < FLOAT_ROWS; r++) c_rows[r] += streams * PANEL;
    }
}

// Inlined, these would lose registers to their caller.
OD_OUTLINE void multiply_by_f32(series c, series a, panel_run b, int64_t k, lookahead *ahead) {
    multiply_rows(c, a, (panel_run){b.first, 4 * PANEL, b.apart, b.count, OD_f32}, k, ahead);
}

OD_OUTLINE void multiply_by_f16(series c, series a, panel_run b, int64_t k, lookahead *ahead) {
    multiply_rows(c, a, (panel_run){b.first, b.step, b.apart, b.count, OD_f16}, k, ahead);
}

OD_INLINE void multiply_by(series c, series a, panel_run b, int64_t k, lookahead *ahead) {
    (b.type == OD_f16 ? multiply_by_f16 : multiply_by_f32)(c, a, b, k, ahead);
}

// The partial results of `slots` of the loaded tile, for up to FLOAT_ROWS queries from `query` on.
OD_INLINE void attend_rows(job *j, float *partials, int64_t query, int64_t rows, od_range slots) {
    const sizes *s = &j->s;
    _Alignas(CACHE_LINE) float scores[FLOAT_ROWS][TILE];
    int64_t first = slots.start / PANEL * PANEL;
    series q = {j->q + query * s->padded_width, s->padded_width, rows};
    panel_run keys = j->key_panels, values = j->value_panels;
    keys.first += first / PANEL * keys.apart;
    keys.count = ceil_div(slots.stop - first, PANEL);
    multiply_by((series){scores[0] + first, TILE, rows}, q, keys, s->width, &j->next_keys);
    for (int64_t r = 0; r < rows; r++) {
        softmax_weights(scores[r], slots, j->task->softcap,
                        partials + r * s->partial + s->padded_value_width);
    }
    series powers = {scores[0] + slots.start, TILE, rows};
    values.first += slots.start * values.step;
    (values.type == OD_f16 ? multiply_by_f16
                           : multiply_by_f32)((series){partials, s->partial, rows}, powers, values,
                                              slots.stop - slots.start, &j->next_values);
}

// Attends to the loaded tile for `queries`, which all see just its `slots`.
static void attend(job *j, int64_t tile, od_range queries, od_range slots) {
    const sizes *s = &j->s;
    for (int64_t query = queries.start; query < queries.stop; query += FLOAT_ROWS) {
        int64_t rows = min64(FLOAT_ROWS, queries.stop - query);
        float *partials = s->shared_bytes ? shared_partial(j, tile, query) : j->fresh;
        if (query > queries.start) j->next_keys.pace = j->next_values.pace = 0;
        if (slots.start == 0 && slots.stop == TILE) {
            attend_rows(j, partials, query, rows, (od_range){0, TILE});
        } else {
            attend_rows(j, partials, query, rows, slots);
        }
        for (int64_t r = 0; !s->shared_bytes && r < rows; r++) {
            merge(j->merged + (query + r) * s->partial, partials + r * s->partial, s);
        }
    }
}

static int64_t query_count(const job *j) { return (j->tokens.stop - j->tokens.start) * j->s.group; }

// Loads a tile and attends to it. Neighbouring tokens that see the same slots are taken together.
static void attend_tile(job *j, int64_t tile, int64_t next_tile) {
    od_range positions = positions_of(j, tile), tokens = j->tokens;
    cache_tile keys = find_tile(j, 0, tile), values = find_tile(j, 1, tile);
    keys.slots = values.slots = seen_by_any(j, positions);
    keys.for_one_pass = values.for_one_pass = query_count(j) <= FLOAT_ROWS;
    if (!keys.segment || keys.slots.start >= keys.slots.stop) return;
    // Both the loading of the keys and their matmul prefetch the next tile's keys.
    j->next_keys = ahead_to(find_tile(j, 0, next_tile), 2 * 4 * j->s.padded_width);
    j->key_panels = load_keys(j->keys, j->s.padded_width, keys, &j->next_keys);
    j->value_panels = load_values(j->values, j->s.padded_value_width, values);
    j->next_values = ahead_to(find_tile(j, 1, next_tile),
                              plain_size(j->value_panels.type) * j->s.padded_value_width);
    for (int64_t token = tokens.start, next; token < tokens.stop; token = next) {
        od_range slots = seen_by(j->task, token, positions);
        for (next = token + 1; next < tokens.stop; next++) {
            od_range other = seen_by(j->task, next, positions);
            if (other.start != slots.start || other.stop != slots.stop) break;
        }
        od_range queries = {(token - tokens.start) * j->s.group,
                            (next - tokens.start) * j->s.group};
        if (slots.start < slots.stop) attend(j, tile, queries, slots);
    }
}

static od_row query_row(const od_view *v, const job *j, int64_t query) {
    int64_t group = j->s.group;
    return row_in(v, j->tokens.start + query / group, j->head * group + query % group);
}

static void walk(job *j, od_range tiles) {
    const sizes *s = &j->s;
    for (int64_t query = 0; tiles.start < tiles.stop && query < query_count(j); query++) {
        od_row q = query_row(&j->task->in[0], j, query);
        for (int64_t d = 0; d < s->width; d += LANES) {
            vf_store(j->q + query * s->padded_width + d,
                     vf_mul(row_load(q, d), vf_splat(j->task->scale)));
        }
    }
    for (int64_t tile = tiles.start; tile < tiles.stop; tile++) {
        attend_tile(j, tile, min64(tile + 1, tiles.stop - 1));
    }
}

static void merge_shared(job *j, od_range tiles) {
    const sizes *s = &j->s;
    for (int64_t tile = tiles.start; tile < tiles.stop; tile++) {
        if (!find_tile(j, 0, tile).segment) continue;
        od_range positions = positions_of(j, tile);
        for (int64_t token = j->tokens.start, query = 0; token < j->tokens.stop; token++) {
            od_range slots = seen_by(j->task, token, positions);
            for (int64_t i = 0; i < s->group; i++, query++) {
                if (slots.start >= slots.stop) continue;
                merge(j->merged + query * s->partial, shared_partial(j, tile, query), s);
            }
        }
    }
}

// Starts a query's merged result with no weight, or with just that of its head's sink.
static void start_merged(job *j, int64_t query) {
    const sizes *s = &j->s;
    const od_view *sinks = &j->task->in[3];
    float *merged = j->merged + query * s->partial, *tail = merged + s->padded_value_width;
    memset(merged, 0, s->partial * sizeof(float));
    tail[TOP] = -FLT_MAX;
    if (!sinks->shape[3]) return; // An input that the step lacks is all zeros.
    tail[TOP] = load_f32(sinks->data + (j->head * s->group + query % s->group) * sinks->stride[3]);
    tail[TOTAL] = 1;
}

static void attend_sequence(job *j) {
    const sizes *s = &j->s;
    if (s->shared_bytes) j->merged = shared_partials(j, s->round_tiles);
    for (int64_t query = 0; j->task->round == 0 && query < query_count(j); query++) {
        start_merged(j, query);
    }
    (s->shared_bytes ? merge_shared : walk)(j, tiles_seen(j));
    if (j->task->round + 1 < j->task->rounds) return;
    for (int64_t query = 0; query < query_count(j); query++) {
        const float *merged = j->merged + query * s->partial;
        od_row out = query_row(&j->task->out[0], j, query);
        float total = vf_total(vf_load(merged + s->padded_value_width + TOTAL));
        vf divisor = vf_splat(total == 0 ? 1 : total);
        for (int64_t d = 0; d < s->value_width; d += LANES) {
            row_store(out, d, vf_div(vf_load(merged + d), divisor));
        }
    }
}

static int64_t attention_scratch(const od_task *task) { return job_in(NULL, task).bytes; }
static int64_t attention_prepared(const od_task *task) { return sizes_of(task).shared_bytes; }

static int64_t attention_rounds(const od_task *task) {
    sizes s = sizes_of(task);
    return s.shared_bytes ? ceil_div(s.table_tiles, s.round_tiles) : 1;
}

static int64_t attention_chunks(const od_task *task) {
    sizes s = sizes_of(task);
    return ceil_div(s.tokens, s.chunk_tokens) * s.kv_heads;
}

// A chunk is some tokens and one KV head.
static void attention_run(const od_task *task, int64_t chunk, char *scratch) {
    job j = job_in(scratch, task);
    chunk = task->chunks - 1 - chunk; // Later tokens see more, so they start first.
    j.head = chunk % j.s.kv_heads;
    j.tokens.stop = chunk / j.s.kv_heads * j.s.chunk_tokens;
    int64_t stop = min64(j.s.tokens, j.tokens.stop + j.s.chunk_tokens);
    while (next_sequence(&j, stop)) attend_sequence(&j);
}
const od_kernel od_attention = {.chunks = attention_chunks,
                                .scratch = attention_scratch,
                                .prepared = attention_prepared,
                                .rounds = attention_rounds,
                                .run = attention_run};

static int64_t tiles_chunks(const od_task *task) {
    int64_t heads = sizes_of(task).kv_heads;
    return round_up(task->threads * CHUNKS_PER_THREAD, heads);
}

// A chunk is one KV head and a share of each sequence's tiles.
static void tiles_run(const od_task *task, int64_t chunk, char *scratch) {
    job j = job_in(scratch, task);
    j.head = chunk % j.s.kv_heads;
    while (next_sequence(&j, j.s.tokens)) {
        od_range all = tiles_seen(&j);
        od_range mine =
            share_of(all.stop - all.start, task->chunks / j.s.kv_heads, chunk / j.s.kv_heads);
        walk(&j, (od_range){all.start + mine.start, all.start + mine.stop});
    }
}
const od_kernel od_attend_tiles = {.chunks = tiles_chunks,
                                   .scratch = attention_scratch,
                                   .prepared = attention_prepared,
                                   .run = tiles_run};
