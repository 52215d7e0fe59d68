// matmul, and quantize, which comes before it when the weights are of a block type.
//
// in[0] is a, in[1] is b, and in[2].data is a as int8 blocks: quantize writes it and matmul reads
// it.
#include "int8_product.h"

OD_EXPORT int64_t od_quantized_bytes(int64_t elements) {
    return round_up(elements / BLOCK * (int64_t)sizeof(int8_block), CACHE_LINE);
}

static void quantize_row(const od_task *task, int64_t row) {
    const float smallest = 127 * 0x1p-126f; // Below it the scale is subnormal, and may flush.
    od_row x = row_of(&task->in[0], row);
    int8_block *block = (int8_block *)task->in[2].data + row * (x.length / BLOCK);
    for (int64_t at = 0; at < x.length; at += BLOCK, block++) {
        vf values[BLOCK / LANES], top = vf_zero(), probe = vf_zero();
        for (int i = 0; i < BLOCK / LANES; i++) {
            values[i] = row_load(x, at + i * LANES);
            top = vf_max(top, vf_abs(values[i]));
            probe = vf_fma(values[i], vf_zero(), probe);
        }
        // The probe is zero, or NaN if a value is not finite. Then the products must be NaN too.
        float largest = vf_largest(top) + vf_total(probe);
        for (int i = 0; i < BLOCK / LANES; i++) {
            values[i] =
                largest >= smallest ? vf_mul(values[i], vf_splat(127 / largest)) : vf_zero();
        }
        vf_store_i8(block->quants, values);
        block->scale = largest / 127;
        int16_t sums[GROUP] = {0};
        for (int i = 0; i < BLOCK; i += GROUP) {
            for (int j = 0; j < GROUP; j++) sums[j] = (int16_t)(sums[j] + block->quants[i + j]);
        }
        block->q4_start[0] = (int16_t)(-Q4_OFFSET * (sums[0] + sums[1]));
        block->q4_start[1] = (int16_t)(-Q4_OFFSET * (sums[2] + sums[3]));
    }
}
OD_ROW_KERNEL(quantize, in[0]);

// A chunk is one batch's band of rows by a run of panels. Each panel meets the whole band in turn,
// so the band should stay in the second-level cache.
enum {
    BAND_BYTES = 192 << 10,
    BAND_MULTIPLE = 12, // Of both INT8_ROWS and FLOAT_ROWS.
    CHUNKS_PER_THREAD = 4,
    SMALLEST_RUN_BYTES = 16 << 10,
    LARGEST_RUN_BYTES = 512 << 10,
};

typedef struct {
    int64_t band_rows, bands, panels, runs, batches;
} tiling;

static tiling tiling_of(const od_task *task) {
    const od_view *out = &task->out[0];
    int64_t k = task->in[1].shape[3], m = out->shape[2];
    int type = task->in[1].type;
    int64_t row_bytes = is_block_type(type) ? od_quantized_bytes(k) : k * 4;
    tiling t = {.panels = ceil_div(out->shape[3], PANEL), .batches = out->shape[0] * out->shape[1]};
    int64_t wanted_bands = max64(1, ceil_div(m * row_bytes, BAND_BYTES));
    t.band_rows = round_up(ceil_div(m, wanted_bands), BAND_MULTIPLE);
    t.bands = ceil_div(m, t.band_rows);
    int64_t bytes = t.panels * panel_bytes(type, k);
    int64_t to_share = ceil_div(task->threads * CHUNKS_PER_THREAD, t.batches);
    int64_t worthwhile = bytes * t.band_rows / BAND_MULTIPLE / SMALLEST_RUN_BYTES;
    t.runs = clamp64(max64(bytes / LARGEST_RUN_BYTES, min64(to_share, worthwhile)), 1, t.panels);
    return t;
}

static int64_t matmul_chunks(const od_task *task) {
    tiling t = tiling_of(task);
    return t.batches * t.bands * t.runs;
}

// The part of a product that one call takes: the rows `band` of the flattened a and out, the
// outputs from `column` on, and the terms in `terms`. It adds to what earlier terms left in out.
typedef struct {
    od_range band, terms;
    int64_t column;
    const char *panel;
} slice;

OD_INLINE void multiply_as(const od_task *task, slice s, int type) {
    const od_view *a = &task->in[0];
    int64_t k = s.terms.stop - s.terms.start, row_blocks = a->shape[3] / BLOCK;
    int64_t step = is_block_type(type) ? INT8_ROWS : FLOAT_ROWS;
    const char *first_a = row_at(a, s.band.start) + s.terms.start * a->stride[3];
    const od_row first_out = row_of(&task->out[0], s.band.start);
    bool accumulate = s.terms.start > 0;
    for (int64_t done = 0; done < s.band.stop - s.band.start; done += step) {
        int64_t rows = min64(step, s.band.stop - s.band.start - done);
        float c[FLOAT_ROWS][PANEL];
        od_row out[FLOAT_ROWS];
        for (int64_t r = 0; r < rows; r++) {
            out[r] = first_out;
            out[r].data += (done + r) * task->out[0].stride[2];
            for (int h = 0; accumulate && h < PANEL; h += LANES) {
                vf_store(c[r] + h, row_load(out[r], s.column + h));
            }
        }
        if (is_block_type(type)) {
            const int8_block *blocks = (const int8_block *)task->in[2].data;
            blocks += (s.band.start + done) * row_blocks + s.terms.start / BLOCK;
            multiply_int8((int8_product){c, accumulate, blocks, row_blocks, s.panel, k / BLOCK},
                          type, rows);
        } else {
            float_product product = {
                .c = c[0],
                .c_stride = PANEL,
                .accumulate = accumulate,
                .streaming = true,
                .a = {first_a + done * a->stride[2], a->stride[2], a->stride[3]},
                .b = s.panel,
                .b_step = PANEL * plain_size(type),
                .k = k};
            multiply_floats(product, type, rows);
        }
        for (int64_t r = 0; r < rows; r++) {
            row_store(out[r], s.column, vf_load(c[r]));
            row_store(out[r], s.column + LANES, vf_load(c[r] + LANES));
        }
    }
}

static void multiply(const od_task *task, slice s) {
    switch (task->in[1].type) {
    case OD_q8_0: multiply_as(task, s, OD_q8_0); break;
    case OD_q4_0: multiply_as(task, s, OD_q4_0); break;
    case OD_f16: multiply_as(task, s, OD_f16); break;
    case OD_bf16: multiply_as(task, s, OD_bf16); break;
    default: multiply_as(task, s, OD_f32);
    }
}

// Packs the rows of b from `row` on as it goes, a stretch of terms at a time, for the same bits.
static void multiply_unpacked(const od_task *task, slice s, int64_t row) {
    enum { STRETCH = 8 * BLOCK };
    _Alignas(CACHE_LINE) char panel[STRETCH * PANEL * sizeof(float)];
    const od_view *b = &task->in[1];
    int64_t k = b->shape[3], rows = min64(PANEL, b->shape[2] - s.column);
    s.panel = panel;
    s.terms.start = 0;
    do {
        s.terms.stop = min64(k, s.terms.start + STRETCH);
        pack_panel(panel, b, row, rows, s.terms);
        multiply(task, s);
    } while ((s.terms.start = s.terms.stop) < k);
}

static void matmul_run(const od_task *task, int64_t chunk, char *scratch) {
    (void)scratch;
    const od_view *b = &task->in[1];
    tiling t = tiling_of(task);
    int64_t m = task->out[0].shape[2], k = b->shape[3];
    int64_t batch = chunk / t.runs / t.bands, first = chunk / t.runs % t.bands * t.band_rows;
    slice s = {.band = {batch * m + first, batch * m + min64(m, first + t.band_rows)},
               .terms = {0, k}};
    od_range run = share_of(t.panels, t.runs, chunk % t.runs);
    for (int64_t p = run.start; p < run.stop; p++) {
        s.column = p * PANEL;
        if (b->packed) {
            s.panel = b->data + p * panel_bytes(b->type, k);
            multiply(task, s);
        } else {
            multiply_unpacked(task, s, batch * b->shape[2] + s.column);
        }
    }
}
const od_kernel od_matmul = {matmul_chunks, NULL, matmul_run};
