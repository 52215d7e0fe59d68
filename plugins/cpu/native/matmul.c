// matmul. A chunk is one batch's band of rows by a run of panels.
#include "panels.h"
#include "product.h"

typedef struct {
    int64_t batches, band_rows, bands, runs;
} tiling;

static tiling tiling_of(const od_task *task) {
    const od_view *b = &task->in[1], *out = &task->out[0];
    tiling t = {.batches = out->shape[0] * out->shape[1]};
    t.band_rows = band_rows(task, b->type, out->shape[2]);
    t.bands = ceil_div(out->shape[2], t.band_rows);
    t.runs = panel_runs(task, b, t.batches, t.band_rows);
    return t;
}

static int64_t matmul_chunks(const od_task *task) {
    tiling t = tiling_of(task);
    return t.batches * t.bands * t.runs;
}

static int64_t matmul_prepared(const od_task *task) {
    return quantized_bytes(task, task->in[1].type);
}

static void matmul_run(const od_task *task, int64_t chunk, char *scratch) {
    (void)scratch;
    tiling t = tiling_of(task);
    int64_t m = task->out[0].shape[2];
    int64_t batch = chunk / t.runs / t.bands, first = chunk / t.runs % t.bands * t.band_rows;
    od_view b = matrix_at(&task->in[1], batch);
    band x;
    x.rows = 0;
    for (int64_t row = first; row < min64(m, first + t.band_rows); row++) {
        add_to_band(&x, task, b.type, batch * m + row, batch * m + row);
    }
    multiply_band(task, &x, &b, t.runs, chunk % t.runs);
}
const od_kernel od_matmul = {
    .chunks = matmul_chunks, .prepared = matmul_prepared, .run = matmul_run};
