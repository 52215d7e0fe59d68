// A tile of one head's cells in a paged cache, converted to f32 for attention's products.
#pragma once

#include "task.h"

enum { TILE = 64 };

// `slots` of the tile that starts at `cell` of `segment`.
typedef struct {
    const od_view *segment;
    int64_t cell, head;
    od_range slots;
} cache_tile;

// Transposes keys into [TILE / PANEL][padded_width][PANEL]. Copies fill the panels that it starts.
void load_keys(float *keys, int64_t padded_width, cache_tile tile);

// As [padded_width / PANEL][TILE][PANEL], with zeros in the spare columns.
void load_values(float *values, int64_t padded_width, cache_tile tile);
