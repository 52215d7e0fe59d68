// matmul. A unit of work is one band of a batch's rows by one panel, and a chunk is a run of units.
#include "matmul_band.h"
#include "panels.h"

typedef struct {
    int64_t batches, band_rows, bands, panels;
} tiling;

static tiling tiling_of(const od_task *task) {
    const od_view *b = &task->in[1], *out = &task->out[0];
    tiling t = {.batches = out->shape[0] * out->shape[1], .panels = ceil_div(b->shape[2], PANEL)};
    t.band_rows = band_rows(task, b->type, out->shape[2]);
    t.bands = ceil_div(out->shape[2], t.band_rows);
    return t;
}

static int64_t matmul_chunks(const od_task *task) {
    tiling t = tiling_of(task);
    int64_t most = t.batches * t.bands * worthwhile_runs(&task->in[1], t.band_rows);
    return min64(most, task->threads * CHUNKS_PER_THREAD);
}

static int64_t matmul_prepared(const od_task *task) {
    return quantized_bytes(task, task->in[1].type);
}

static void matmul_run(const od_task *task, int64_t chunk, char *scratch) {
    (void)scratch;
    tiling t = tiling_of(task);
    int64_t m = task->out[0].shape[2];
    od_range work = tapered_share(t.batches * t.bands * t.panels, task->chunks, chunk);
    for (int64_t index = work.start / t.panels; index * t.panels < work.stop; index++) {
        int64_t batch = index / t.bands, first = index % t.bands * t.band_rows;
        od_range panels = {max64(0, work.start - index * t.panels),
                           min64(t.panels, work.stop - index * t.panels)};
        od_view b = matrix_at(&task->in[1], batch);
        band x;
        x.rows = 0;
        for (int64_t row = first; row < min64(m, first + t.band_rows); row++) {
            add_to_band(&x, task, b.type, batch * m + row, batch * m + row);
        }
        multiply_band(task, &x, &b, panels);
    }
}
const od_kernel od_matmul = {
    .chunks = matmul_chunks, .prepared = matmul_prepared, .run = matmul_run};
