// copy, gather_rows and scatter_rows. The rows of the last two are [1, ids, heads, width].
#include "convert.h"

static void copy_row(const od_task *task, int64_t row) {
    const od_view *x = &task->in[0], *out = &task->out[0];
    convert_row(row_of(out, row), out->type, row_of(x, row), x->type);
}
OD_ROW_KERNEL(copy, out[0]);

static int64_t id_at(const od_view *ids, int64_t index) {
    return load_i32(ids->data + index * ids->stride[3]);
}

static void gather_rows_row(const od_task *task, int64_t row) {
    const od_view *rows = &task->out[0];
    od_row out = row_of(rows, row);
    int64_t id = id_at(&task->in[0], row / rows->shape[2]);
    const od_view *segment = table_segment(&task->tables[0], &id);
    if (segment) {
        read_row(out, rows->type, segment, id, row % rows->shape[2]);
    } else {
        for (int64_t i = 0; i < out.length; i += LANES) row_store(out, i, vf_zero());
    }
}
OD_ROW_KERNEL(gather_rows, out[0]);

// Each chunk owns the ids with one remainder, so that repeated ids never race.
static int64_t scatter_chunks(const od_task *task) {
    return clamp64(row_chunks(&task->in[1]), 1, task->threads);
}

static void scatter_run(const od_task *task, int64_t chunk, char *scratch) {
    (void)scratch;
    enum { NEIGHBOURS = 8 }; // Adjacent rows may share a cache line, so they go to one chunk.
    const od_view *rows = &task->in[1];
    for (int64_t index = 0; index < rows->shape[1]; index++) {
        int64_t id = id_at(&task->in[0], index);
        if (id / NEIGHBOURS % task->chunks != chunk) continue;
        const od_view *segment = table_segment(&task->tables[0], &id);
        for (int64_t head = 0; segment && head < rows->shape[2]; head++) {
            convert_row(row_of(segment, id * rows->shape[2] + head), segment->type,
                        row_of(rows, index * rows->shape[2] + head), rows->type);
        }
    }
}
const od_kernel od_scatter_rows = {.chunks = scatter_chunks, .run = scatter_run};
