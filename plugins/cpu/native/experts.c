// matmul_experts, and `route`, which comes before it and sorts its rows by expert.
//
// A row is a token and a slot. A chunk is a band of one expert's rows by a run of its panels. How
// many bands there are is data, so there are chunks for the most, and the spare ones do nothing.
//
// in[0] is [1, tokens, slots or 1, k], in[1] the ids, and each segment [1, experts, n, k].
#include "matmul_band.h"
#include "panels.h"

typedef struct {
    int64_t experts; // Their number. As an id, it stands for every id that is out of range.
    int64_t rows, band_rows, max_bands;
} sizes;

typedef struct {
    int64_t expert;
    od_range places; // Where its rows are in `order`.
} route;

// What `route` writes. It depends on no weight but by the experts' count, k and kind of type, so
// matmuls that agree in those can share it.
typedef struct {
    route *bands;   // [max_bands], the last ones empty
    int64_t *order; // [rows], by expert
    int64_t *next;  // [experts + 1], the place in `order` for each expert's next row
} routes;

static const od_view *first_segment(const od_task *task) { return task->tables[0].segments; }

static sizes sizes_of(const od_task *task) {
    const od_view *first = first_segment(task);
    int64_t last = task->tables[0].count - 1;
    sizes s = {.experts = last * first->shape[1] + first[last].shape[1]};
    s.rows = row_count(&task->out[0]);
    s.band_rows = band_rows(task, first->type, s.rows);
    s.max_bands = min64(s.rows, s.experts + 1 + s.rows / s.band_rows);
    return s;
}

static routes routes_of(const od_task *task, const sizes *s) {
    route *bands = (route *)(task->prepared + quantized_bytes(task, first_segment(task)->type));
    int64_t *order = (int64_t *)(bands + s->max_bands);
    return (routes){bands, order, order + s->rows};
}

static int64_t experts_prepared(const od_task *task) {
    sizes s = sizes_of(task);
    return quantized_bytes(task, first_segment(task)->type) + s.max_bands * (int64_t)sizeof(route) +
           (s.rows + s.experts + 1) * (int64_t)sizeof(int64_t);
}

static int64_t expert_of(const od_task *task, const sizes *s, int64_t row) {
    const od_view *ids = &task->in[1];
    int64_t id = entry_at(ids, row / ids->shape[3], row % ids->shape[3]);
    return id < 0 || id >= s->experts ? s->experts : id;
}

static int64_t route_chunks(const od_task *task) {
    (void)task;
    return 1;
}

// Sorts the rows by expert, with a counting sort.
static void route_run(const od_task *task, int64_t chunk, char *scratch) {
    (void)chunk, (void)scratch;
    sizes s = sizes_of(task);
    routes r = routes_of(task, &s);
    memset(r.bands, 0, s.max_bands * sizeof *r.bands);
    memset(r.next, 0, (s.experts + 1) * sizeof *r.next);
    for (int64_t row = 0; row < s.rows; row++) r.next[expert_of(task, &s, row)]++;
    for (int64_t expert = 0, start = 0; expert <= s.experts; expert++) {
        int64_t stop = start + r.next[expert];
        r.next[expert] = start;
        for (; start < stop; start = min64(stop, start + s.band_rows)) {
            *r.bands++ = (route){expert, {start, min64(stop, start + s.band_rows)}};
        }
    }
    for (int64_t row = 0; row < s.rows; row++) r.order[r.next[expert_of(task, &s, row)]++] = row;
}
const od_kernel od_route = {.chunks = route_chunks, .run = route_run};

static int64_t experts_chunks(const od_task *task) {
    sizes s = sizes_of(task);
    // A token's experts are seldom the same, so there is work for at least one band for each slot.
    int64_t slots = task->out[0].shape[2], rows = min64(s.band_rows, task->out[0].shape[1]);
    int64_t to_share = ceil_div(task->threads * CHUNKS_PER_THREAD, slots);
    return s.max_bands * min64(to_share, worthwhile_runs(first_segment(task), rows));
}

static void zero_row(od_row out) {
    for (int64_t i = 0; i < out.length; i += LANES) row_store(out, i, vf_zero());
}

static void experts_run(const od_task *task, int64_t chunk, char *scratch) {
    (void)scratch;
    sizes s = sizes_of(task);
    routes r = routes_of(task, &s);
    int64_t runs = task->chunks / s.max_bands, run = chunk % runs;
    route mine = r.bands[chunk / runs];
    const od_view *segment = table_segment(&task->tables[0], &mine.expert);
    int64_t rows_per_a = task->out[0].shape[2] / task->in[0].shape[2];
    band x;
    x.rows = 0;
    for (int64_t place = mine.places.start; place < mine.places.stop; place++) {
        int64_t row = r.order[place];
        if (segment) {
            add_to_band(&x, task, segment->type, row / rows_per_a, row);
        } else if (run == 0) {
            zero_row(row_of(&task->out[0], row));
        }
    }
    if (x.rows == 0) return;
    od_view b = matrix_at(segment, mine.expert);
    multiply_band(task, &x, &b, share_of(ceil_div(b.shape[2], PANEL), runs, run));
}
const od_kernel od_matmul_experts = {
    .chunks = experts_chunks, .prepared = experts_prepared, .run = experts_run};
