// What matmul and matmul_experts share: a band of rows by a run of one matrix's panels.
//
// Each panel meets the whole band in turn, so a stretch of a band should stay in the second-level
// cache.
#pragma once

#include "task.h"

enum { MAX_BAND_ROWS = 264 };

// Rows of activations that are multiplied together, and where their results go. They may lie
// anywhere. Those of `a` are f32, or int8 blocks for weights of a block type.
typedef struct {
    int64_t rows;
    const char *a[MAX_BAND_ROWS];
    char *out[MAX_BAND_ROWS];
} band;

// The bytes that `quantize` writes for in[0], or none for weights of a plain `type`.
int64_t quantized_bytes(const od_task *task, int type);

// The most rows that a band should have, when `rows` in all are cut into bands of about one size.
int64_t band_rows(const od_task *task, int type, int64_t rows);

// The most runs of the panels of matrix `b` that are each worth a chunk, for a band of `rows`.
int64_t worthwhile_runs(const od_view *b, int64_t rows);

// Appends row `a_row` of in[0], whose result goes to row `out_row` of out[0].
void add_to_band(band *x, const od_task *task, int type, int64_t a_row, int64_t out_row);

// Multiplies `x` by `panels` of matrix `b`, packed or not.
void multiply_band(const od_task *task, const band *x, const od_view *b, od_range panels);
