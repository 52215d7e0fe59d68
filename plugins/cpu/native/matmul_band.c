// Multiplies a band of rows by a run of one matrix's panels.
#include "matmul_band.h"

#include "float_matmul.h"
#include "int8_matmul.h"

enum {
    BAND_BYTES = 256 << 10,
    FEW_ROWS = 12,
    BAND_MULTIPLE = 3 * INT8_ROWS, // It is a multiple of FLOAT_ROWS too.
    MAX_TILE_ROWS = 8,
    SMALLEST_RUN_BYTES = 16 << 10,
    // The terms that are taken at a time, so that a panel's part stays in the first-level cache.
    STRETCH = 4 * SUPERBLOCK,
    UNPACKED_STRETCH = SUPERBLOCK,
};
_Static_assert(MAX_BAND_ROWS % BAND_MULTIPLE == 0, "a band is whole tiles");
_Static_assert((int)INT8_ROWS <= MAX_TILE_ROWS && (int)FLOAT_ROWS <= MAX_TILE_ROWS, "rows fit");
_Static_assert(MAX_STREAMS *STREAMING_ROWS <= FEW_INT8_ROWS, "a tile has room for all sums");

int64_t quantized_bytes(const od_task *task, int type) {
    const od_view *a = &task->in[0];
    return is_block_type(type) ? round_up(row_count(a) * quantized_row_bytes(a), CACHE_LINE) : 0;
}

// The length of the near-equal stretches into which `k` terms are cut. Few rows take a panel whole,
// since memory is fastest when read in order.
static int64_t stretch_of(int64_t k, int64_t rows) {
    if (k <= STRETCH || rows <= FEW_ROWS) return k;
    return round_up(ceil_div(k, ceil_div(k, STRETCH)), SUPERBLOCK);
}

int64_t band_rows(const od_task *task, int type, int64_t rows) {
    int64_t terms = stretch_of(task->in[0].shape[3], rows);
    int64_t row_bytes =
        is_block_type(type) ? terms / BLOCK * (int64_t)sizeof(int8_block) : terms * 4;
    int64_t bands = max64(ceil_div(rows, MAX_BAND_ROWS), ceil_div(rows * row_bytes, BAND_BYTES));
    return round_up(ceil_div(rows, bands), BAND_MULTIPLE);
}

int64_t worthwhile_runs(const od_view *b, int64_t rows) {
    int64_t panels = ceil_div(b->shape[2], PANEL);
    int64_t bytes = panels * panel_bytes(b->type, b->shape[3]);
    return clamp64(bytes * ceil_div(rows, FEW_ROWS) / SMALLEST_RUN_BYTES, 1, panels);
}

void add_to_band(band *x, const od_task *task, int type, int64_t a_row, int64_t out_row) {
    const od_view *a = &task->in[0];
    x->a[x->rows] =
        is_block_type(type) ? task->prepared + a_row * quantized_row_bytes(a) : row_at(a, a_row);
    x->out[x->rows++] = row_at(&task->out[0], out_row);
}

// The part of a matmul that one call takes: the terms in `terms`, at which `panel` starts, for the
// outputs from each stream's column on. It adds to what earlier terms left in out.
typedef struct {
    od_range terms;
    int64_t streams, columns[MAX_STREAMS];
    const char *panel;
    int64_t apart;
    uintptr_t next; // What the next call will read.
    const wide_block *wide;
} slice;

// Points `c` at where the sums of `rows` go. That is out itself, if it can be, or else `spare`.
OD_INLINE bool open_sums(float *c[], float spare[][PANEL], od_row out, const band *x, od_range rows,
                         const slice *s) {
    bool direct = out.stride == sizeof(float) && s->columns[s->streams - 1] + PANEL <= out.length;
    for (int64_t stream = 0, i = 0; stream < s->streams; stream++) {
        int64_t column = s->columns[stream];
        OD_KEEP_LOOP
        for (int64_t r = rows.start; r < rows.stop; r++, i++) {
            out.data = x->out[r];
            c[i] = direct ? (float *)out.data + column : spare[i];
            if (direct || !s->terms.start) continue;
            vp_store(c[i], vp_of(row_load(out, column), row_load(out, column + LANES)));
        }
    }
    return direct;
}

static void close_sums(float *const c[], od_row out, const band *x, od_range rows, const slice *s) {
    for (int64_t stream = 0, i = 0; stream < s->streams; stream++) {
        for (int64_t r = rows.start; r < rows.stop; r++, i++) {
            out.data = x->out[r];
            row_store(out, s->columns[stream], vf_load(c[i]));
            row_store(out, s->columns[stream] + LANES, vf_load(c[i] + LANES));
        }
    }
}

// Multiplies a band by a slice, specialized for `kind`, which is Q8_0 for all block types.
OD_INLINE void multiply_as(const od_task *task, const band *x, slice s, int type, int kind,
                           int64_t a_step) {
    const int64_t k = s.terms.stop - s.terms.start, bytes = panel_bytes(type, k);
    const int tile = is_block_type(kind) ? INT8_ROWS : FLOAT_ROWS;
    const od_row out = row_of(&task->out[0], 0);
    const bool accumulate = s.terms.start > 0;
    lookahead ahead = x->rows <= tile ? just_ahead(s.panel, s.apart)
                                      : spread_over(s.next, ceil_div(x->rows, tile));
    for (od_range rows = {0, 0}; rows.stop < x->rows; pass_over(&ahead, bytes)) {
        const int64_t first = rows.stop, left = x->rows - first;
        const int most = is_block_type(kind) && left < tile ? FEW_INT8_ROWS : tile;
        rows = (od_range){first, first + min64(most, left)};
        float *c[MAX_TILE_ROWS], spare[MAX_TILE_ROWS][PANEL];
        const char *a[MAX_TILE_ROWS];
        int64_t skipped = is_block_type(kind) ? s.terms.start / BLOCK * (int64_t)sizeof(int8_block)
                                              : s.terms.start * a_step;
        OD_UNROLL
        for (int r = 0; r < tile; r++) a[r] = x->a[min64(first + r, rows.stop - 1)] + skipped;
        bool direct = open_sums(c, spare, out, x, rows, &s);
        if (is_block_type(kind)) {
            int8_matmul p = {c, accumulate, a, s.panel, s.wide, k, s.apart, ahead};
            multiply_int8(&p, type, rows.stop - first);
        } else {
            int64_t b_step = PANEL * plain_size(kind);
            float_matmul p = {c, accumulate, a, s.panel, a_step, b_step, k, s.apart, ahead, false};
            multiply_floats(p, kind, rows.stop - first);
        }
        if (!direct) close_sums(c, out, x, rows, &s);
    }
}

static void multiply(const od_task *task, const band *x, slice s, int type) {
    const int64_t a_step = task->in[0].stride[3], dense = sizeof(float);
    if (is_block_type(type)) {
        multiply_as(task, x, s, type, OD_q8_0, 0);
    } else if (type == OD_f32) {
        multiply_as(task, x, s, type, OD_f32, a_step);
    } else if (type == OD_bf16) {
        multiply_as(task, x, s, type, OD_bf16, a_step);
    } else if (a_step != dense) {
        multiply_as(task, x, s, type, OD_f16, a_step);
    } else {
        multiply_as(task, x, s, type, OD_f16, dense);
    }
}

// Multiplies a band by a slice of a type with a codebook, a stretch at a time.
static void multiply_expanded(const od_task *task, const band *x, slice s, int type) {
    expanded_superblock expanded[STRETCH / SUPERBLOCK];
    slice part = s;
    part.panel = (const char *)expanded;
    do {
        int64_t k = min64(STRETCH, s.terms.stop - part.terms.start);
        part.terms.stop = part.terms.start + k;
        expand_panel(expanded, type, s.panel + panel_bytes(type, part.terms.start - s.terms.start),
                     k);
        multiply(task, x, part, OD_expanded);
        part.terms.start += k;
    } while (part.terms.start < s.terms.stop);
}

// Multiplies a band by some terms of one panel, which it first packs or expands if it must, and
// widens if that pays. None of those changes a bit.
static void multiply_stretch(const od_task *task, const band *x, const od_view *b, int64_t panel,
                             od_range terms) {
    _Alignas(CACHE_LINE) char packed[UNPACKED_STRETCH * PANEL * sizeof(float)];
    _Alignas(CACHE_LINE) wide_block wide[STRETCH / BLOCK];
    int64_t k = b->shape[3];
    slice s = {terms, 1, {panel * PANEL}, .panel = packed, .next = (uintptr_t)packed};
    if (b->packed) {
        s.panel = b->data + panel_bytes(b->type, panel * k + terms.start);
        s.next = (uintptr_t)s.panel + (uintptr_t)panel_bytes(b->type, k);
    } else {
        pack_panel(packed, b, panel * PANEL, terms);
    }
    if (has_codebook(b->type)) {
        multiply_expanded(task, x, s, b->type);
        return;
    }
    bool fits = terms.stop - terms.start <= STRETCH;
    if (fits && is_block_type(b->type) && worth_widening(b->type, x->rows)) {
        widen_panel(wide, b->type, s.panel, terms.stop - terms.start);
        s.wide = wide;
    }
    multiply(task, x, s, b->type);
}

// Takes the panels two at a time, one from each half. Gives the odd one, if any, that is left.
static od_range multiply_pairs(const od_task *task, const band *x, const od_view *b,
                               od_range panels) {
    int64_t half = (panels.stop - panels.start) / 2, bytes = panel_bytes(b->type, b->shape[3]);
    for (int64_t p = panels.start; p < panels.start + half; p++) {
        slice s = {{0, b->shape[3]},
                   2,
                   {p * PANEL, (p + half) * PANEL},
                   .panel = b->data + p * bytes,
                   .apart = half * bytes};
        multiply(task, x, s, b->type);
    }
    return (od_range){panels.start + 2 * half, panels.stop};
}

void multiply_band(const od_task *task, const band *x, const od_view *b, od_range panels) {
    int64_t k = b->shape[3], stretch = b->packed ? stretch_of(k, x->rows) : UNPACKED_STRETCH;
    bool streams = b->packed && k && x->rows <= STREAMING_ROWS && !has_codebook(b->type);
    if (streams) panels = multiply_pairs(task, x, b, panels);
    od_range terms = {0, 0};
    do {
        terms = (od_range){terms.stop, min64(k, terms.stop + stretch)};
        for (int64_t p = panels.start; p < panels.stop; p++) multiply_stretch(task, x, b, p, terms);
    } while (terms.stop < k);
}
