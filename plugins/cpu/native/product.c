// A band of rows by a run of one matrix's panels.
#include "product.h"

#include "float_product.h"
#include "int8_product.h"

enum {
    BAND_BYTES = 256 << 10,
    BAND_MULTIPLE = 12, // Of both INT8_ROWS and FLOAT_ROWS.
    SMALLEST_RUN_BYTES = 16 << 10,
    LARGEST_RUN_BYTES = 512 << 10,
    // The terms that are packed or widened at a time, so as to stay in the first-level cache.
    PACKED_STRETCH = SUPERBLOCK,
    WIDE_STRETCH = 4 * SUPERBLOCK,
};
_Static_assert(MAX_BAND_ROWS % BAND_MULTIPLE == 0, "a band is whole tiles");

int64_t quantized_bytes(const od_task *task, int type) {
    const od_view *a = &task->in[0];
    return is_block_type(type) ? round_up(row_count(a) * quantized_row_bytes(a), CACHE_LINE) : 0;
}

int64_t band_rows(const od_task *task, int type, int64_t rows) {
    const od_view *a = &task->in[0];
    int64_t row_bytes = is_block_type(type) ? quantized_row_bytes(a) : a->shape[3] * 4;
    int64_t bands = max64(ceil_div(rows, MAX_BAND_ROWS), ceil_div(rows * row_bytes, BAND_BYTES));
    return round_up(ceil_div(rows, bands), BAND_MULTIPLE);
}

int64_t panel_runs(const od_task *task, const od_view *b, int64_t products, int64_t rows) {
    int64_t panels = ceil_div(b->shape[2], PANEL);
    int64_t bytes = panels * panel_bytes(b->type, b->shape[3]);
    int64_t to_share = ceil_div(task->threads * CHUNKS_PER_THREAD, products);
    int64_t worthwhile = bytes * ceil_div(rows, BAND_MULTIPLE) / SMALLEST_RUN_BYTES;
    return clamp64(max64(bytes / LARGEST_RUN_BYTES, min64(to_share, worthwhile)), 1, panels);
}

void add_to_band(band *x, const od_task *task, int type, int64_t a_row, int64_t out_row) {
    const od_view *a = &task->in[0];
    x->a[x->rows] =
        is_block_type(type) ? task->prepared + a_row * quantized_row_bytes(a) : row_at(a, a_row);
    x->out[x->rows++] = row_at(&task->out[0], out_row);
}

// The part of a product that one call takes: the outputs from `column` on, and the terms in
// `terms`, at which `panel` starts. It adds to what earlier terms left in out.
typedef struct {
    od_range terms;
    int64_t column;
    const char *panel;
    const wide_block *wide;
} slice;

// All block types take one path, with `kind` as Q8_0.
OD_INLINE void multiply_as(const od_task *task, const band *x, slice s, int type, int kind) {
    const int64_t k = s.terms.stop - s.terms.start, a_stride = task->in[0].stride[3];
    const int64_t step = is_block_type(kind) ? INT8_ROWS : FLOAT_ROWS;
    const bool accumulate = s.terms.start > 0;
    od_row out = row_of(&task->out[0], 0);
    for (int64_t done = 0; done < x->rows; done += step) {
        int64_t rows = min64(step, x->rows - done);
        float c[FLOAT_ROWS][PANEL];
        for (int64_t r = 0; accumulate && r < rows; r++) {
            out.data = x->out[done + r];
            vf_store(c[r], row_load(out, s.column));
            vf_store(c[r] + LANES, row_load(out, s.column + LANES));
        }
        if (is_block_type(kind)) {
            int8_product p = {c, accumulate, .panel = s.panel, .wide = s.wide, .k = k};
            for (int64_t r = 0; r < rows; r++) {
                p.a[r] = (const int8_block *)x->a[done + r] + s.terms.start / BLOCK;
            }
            multiply_int8(&p, type, rows);
        } else {
            float_product p = {.c = c[0],
                               .c_stride = PANEL,
                               .accumulate = accumulate,
                               .streaming = true,
                               .a.stride = a_stride,
                               .b = s.panel,
                               .b_step = PANEL * plain_size(kind),
                               .k = k};
            OD_UNROLL
            for (int r = 0; r < FLOAT_ROWS; r++) {
                p.a.rows[r] = x->a[done + min64(r, rows - 1)] + s.terms.start * a_stride;
            }
            multiply_floats(p, kind, rows);
        }
        for (int64_t r = 0; r < rows; r++) {
            out.data = x->out[done + r];
            row_store(out, s.column, vf_load(c[r]));
            row_store(out, s.column + LANES, vf_load(c[r] + LANES));
        }
    }
}

static void multiply(const od_task *task, const band *x, slice s, int type) {
    switch (type) {
    case OD_f32: multiply_as(task, x, s, type, OD_f32); break;
    case OD_f16: multiply_as(task, x, s, type, OD_f16); break;
    case OD_bf16: multiply_as(task, x, s, type, OD_bf16); break;
    default: multiply_as(task, x, s, type, OD_q8_0);
    }
}

// Packs and widens a stretch of terms at a time, where there is need or gain, for the same bits.
static void multiply_panel(const od_task *task, const band *x, const od_view *b, int64_t panel) {
    _Alignas(CACHE_LINE) char packed[PACKED_STRETCH * PANEL * sizeof(float)];
    _Alignas(CACHE_LINE) wide_block wide[WIDE_STRETCH / BLOCK];
    int type = b->type;
    bool widen = is_block_type(type) && worth_widening(type, x->rows);
    int64_t k = b->shape[3], stretch = !b->packed ? PACKED_STRETCH : widen ? WIDE_STRETCH : k;
    slice s = {.column = panel * PANEL, .panel = packed, .wide = widen ? wide : NULL};
    do {
        s.terms.stop = min64(k, s.terms.start + stretch);
        if (b->packed) {
            s.panel = b->data + panel_bytes(type, panel * k + s.terms.start);
        } else {
            pack_panel(packed, b, s.column, s.terms);
        }
        if (widen) widen_panel(wide, type, s.panel, s.terms.stop - s.terms.start);
        multiply(task, x, s, type);
    } while ((s.terms.start = s.terms.stop) < k);
}

void multiply_band(const od_task *task, const band *x, const od_view *b, int64_t runs,
                   int64_t run) {
    od_range panels = share_of(ceil_div(b->shape[2], PANEL), runs, run);
    for (int64_t p = panels.start; p < panels.stop; p++) multiply_panel(task, x, b, p);
}
