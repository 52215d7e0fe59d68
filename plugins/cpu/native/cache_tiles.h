// A tile of one head's cells in a paged cache, as panels for attention's matmuls.
#pragma once

#include "lookahead.h"

enum { TILE = 64 };

// Some `slots` of the tile that starts at `cell` of `segment`.
typedef struct {
    const od_view *segment;
    int64_t cell, head;
    od_range slots;
    bool for_one_pass; // The tile is read once, so f16 is not worth converting before the matmul.
} cache_tile;

// `count` panels of f32 or f16. In bytes, they lie `apart`, and a panel's terms a `step` apart.
typedef struct {
    const char *first;
    int64_t step, apart, count;
    int type;
} panel_run;

// Transposes keys into [TILE / PANEL][padded_width][PANEL]. Copies fill the panels that it starts.
panel_run load_keys(float *keys, int64_t padded_width, cache_tile tile, lookahead *ahead);

// Copies values into [padded_width / PANEL][TILE][PANEL], with zeros in the spare columns. For one
// pass, values that are already laid out as panels are read in place.
panel_run load_values(float *values, int64_t padded_width, cache_tile tile);
