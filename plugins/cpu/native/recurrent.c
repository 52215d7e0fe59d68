// causal_conv1d and gated_delta. In both, each column of the state evolves on its own. So a thread
// takes a strip of columns into its scratch, and carries it through all the tokens in order.
#include "simd.h"

enum { CONTINUE = -1, SOURCE = 0, TARGET = 1 };

// Some rows and columns of a slot, and their copy as [rows][width], with zeros in spare columns.
typedef struct {
    float *values;
    od_range rows;
    int64_t column, width;
} strip;

// The columns of `row` that are in the strip.
OD_INLINE od_row within(od_row row, const strip *s) {
    return (od_row){row.data + s->column * row.stride, row.stride,
                    min64(s->width, row.length - s->column)};
}

OD_INLINE void load_columns(float *values, od_row row, int64_t width) {
    if (row.stride == sizeof(float) && row.length == width) {
        for (int64_t i = 0; i < width; i += LANES) vf_store(values + i, vf_load(row.data + 4 * i));
        return;
    }
    for (int64_t i = 0; i < width; i += LANES) {
        vf_store(values + i, i < row.length ? row_load(row, i) : vf_zero());
    }
}

OD_INLINE void store_columns(od_row row, const float *values, int64_t width) {
    if (row.stride == sizeof(float) && row.length == width) {
        for (int64_t i = 0; i < width; i += LANES) vf_store(row.data + 4 * i, vf_load(values + i));
        return;
    }
    for (int64_t i = 0; i < row.length; i += LANES) row_store(row, i, vf_load(values + i));
}

// Loads the state that `token` starts from, unless it continues from the token before.
OD_INLINE void begin_token(const od_task *task, const od_view *slots, int64_t token,
                           const strip *s) {
    int64_t slot = entry_at(slots, token, SOURCE), rows = s->rows.stop - s->rows.start;
    if (slot == CONTINUE && token > 0) return;
    const od_view *segment = table_segment(&task->tables[0], &slot);
    if (!segment) memset(s->values, 0, rows * s->width * sizeof(float));
    for (int64_t i = 0; segment && i < rows; i++) {
        od_row row = within(row_in(segment, slot, s->rows.start + i), s);
        load_columns(s->values + i * s->width, row, s->width);
        // Prefetch the next strip's part of the row, since the processor misses so short a stream.
        for (int at = 0; at < 4 * s->width; at += CACHE_LINE)
            prefetch((uintptr_t)row.data + 4 * s->width + at, FIRST_LEVEL);
    }
}

OD_INLINE void end_token(const od_task *task, const od_view *slots, int64_t token, const strip *s) {
    int64_t slot = entry_at(slots, token, TARGET);
    const od_view *segment = table_segment(&task->tables[0], &slot);
    for (int64_t i = 0; segment && i < s->rows.stop - s->rows.start; i++) {
        store_columns(within(row_in(segment, slot, s->rows.start + i), s), s->values + i * s->width,
                      s->width);
    }
}

// causal_conv1d reads x, weight and slots. Its scratch is the window and the weights, each as
// [taps][CHANNELS].
enum { CHANNELS = 256 };

static int64_t conv_strips(const od_task *task) { return ceil_div(task->in[0].shape[3], CHANNELS); }

static int64_t conv_chunks(const od_task *task) {
    return min64(conv_strips(task), task->threads * CHUNKS_PER_THREAD);
}

static int64_t conv_scratch(const od_task *task) {
    return 2 * task->in[1].shape[3] * CHANNELS * (int64_t)sizeof(float);
}

static void convolve_strip(const od_task *task, int64_t index, float *window) {
    const od_view *x = &task->in[0], *weight = &task->in[1], *slots = &task->in[2];
    int64_t taps = weight->shape[3];
    float *weights = window + taps * CHANNELS, *newest = weights - CHANNELS;
    const strip s = {window, {0, taps - 1}, index * CHANNELS, CHANNELS};
    for (int64_t tap = 0; tap < taps; tap++) {
        od_row column = {weight->data + tap * weight->stride[3], weight->stride[2], x->shape[3]};
        column = within(column, &s);
        memset(weights + tap * CHANNELS, 0, CHANNELS * sizeof(float));
        copy_strided((char *)(weights + tap * CHANNELS), sizeof(float), column.data, column.stride,
                     column.length, sizeof(float));
    }
    for (int64_t token = 0; token < x->shape[2]; token++) {
        begin_token(task, slots, token, &s);
        load_columns(newest, within(row_of(x, token), &s), CHANNELS);
        od_row out = within(row_of(&task->out[0], token), &s);
        for (int64_t i = 0; i < out.length; i += LANES) {
            vf sum = vf_zero();
            for (int64_t at = i; at < taps * CHANNELS; at += CHANNELS) {
                sum = vf_fma(vf_load(window + at), vf_load(weights + at), sum);
            }
            row_store(out, i, sum);
        }
        memmove(window, window + CHANNELS, (taps - 1) * CHANNELS * sizeof(float));
        end_token(task, slots, token, &s);
    }
}

static void conv_run(const od_task *task, int64_t chunk, char *scratch) {
    od_range strips = share_of(conv_strips(task), task->chunks, chunk);
    for (int64_t i = strips.start; i < strips.stop; i++) convolve_strip(task, i, (float *)scratch);
}
const od_kernel od_causal_conv1d = {
    .chunks = conv_chunks, .scratch = conv_scratch, .run = conv_run};

// gated_delta. A strip is some columns of one head: few enough for their sums to live in registers.
enum { Q, K, V, DECAY, BETA, SLOTS };
enum { VECTORS = 4, COLUMNS = VECTORS * LANES };

static int64_t strips_per_head(const od_task *task) {
    return ceil_div(task->in[V].shape[3], COLUMNS);
}

static int64_t delta_strips(const od_task *task) {
    return task->in[V].shape[2] * strips_per_head(task);
}

static int64_t delta_chunks(const od_task *task) {
    return min64(delta_strips(task), task->threads * CHUNKS_PER_THREAD);
}

static int64_t delta_scratch(const od_task *task) {
    return max64(1, task->in[K].shape[3]) * COLUMNS * (int64_t)sizeof(float);
}

OD_INLINE vf splat_at(od_row row, int64_t i) {
    return vf_splat(load_f32(row.data + i * row.stride));
}

// Runs one token. `values` has its v on the way in, and its output on the way out.
OD_INLINE void advance(float *state, od_row q, od_row k, float values[COLUMNS], vf kept, vf beta) {
    vf sums[VECTORS], change[VECTORS];
    OD_UNROLL
    for (int j = 0; j < VECTORS; j++) sums[j] = vf_zero();
    for (int64_t i = 0; i < k.length; i++) {
        vf key = splat_at(k, i);
        OD_UNROLL
        for (int j = 0; j < VECTORS; j++) {
            sums[j] = vf_fma(key, vf_load(state + i * COLUMNS + j * LANES), sums[j]);
        }
    }
    OD_UNROLL
    for (int j = 0; j < VECTORS; j++) {
        change[j] = vf_mul(beta, vf_sub(vf_load(values + j * LANES), vf_mul(kept, sums[j])));
        sums[j] = vf_zero();
    }
    for (int64_t i = 0; i < k.length; i++, state += COLUMNS) {
        vf key = splat_at(k, i), query = splat_at(q, i);
        OD_UNROLL
        for (int j = 0; j < VECTORS; j++) {
            vf next = vf_fma(key, change[j], vf_mul(kept, vf_load(state + j * LANES)));
            vf_store(state + j * LANES, next);
            sums[j] = vf_fma(query, next, sums[j]);
        }
    }
    OD_UNROLL
    for (int j = 0; j < VECTORS; j++) vf_store(values + j * LANES, sums[j]);
}

static void scan_strip(const od_task *task, int64_t index, float *state) {
    const od_view *in = task->in;
    int64_t heads = in[V].shape[2], groups = in[K].shape[2], width = in[K].shape[3];
    int64_t head = index / strips_per_head(task), column = index % strips_per_head(task) * COLUMNS;
    int64_t group = task->kind == OPDOCK_KIND_GROUPED ? head / (heads / groups) : head % groups;
    const strip s = {state, {head * width, (head + 1) * width}, column, COLUMNS};
    for (int64_t token = 0; token < in[V].shape[1]; token++) {
        float values[COLUMNS];
        begin_token(task, &in[SLOTS], token, &s);
        load_columns(values, within(row_in(&in[V], token, head), &s), COLUMNS);
        advance(state, row_in(&in[Q], token, group), row_in(&in[K], token, group), values,
                vf_exp(splat_at(row_of(&in[DECAY], token), head)),
                splat_at(row_of(&in[BETA], token), head));
        store_columns(within(row_in(&task->out[0], token, head), &s), values, COLUMNS);
        end_token(task, &in[SLOTS], token, &s);
    }
}

static void delta_run(const od_task *task, int64_t chunk, char *scratch) {
    od_range strips = share_of(delta_strips(task), task->chunks, chunk);
    for (int64_t i = strips.start; i < strips.stop; i++) scan_strip(task, i, (float *)scratch);
}
const od_kernel od_gated_delta = {
    .chunks = delta_chunks, .scratch = delta_scratch, .run = delta_run};
