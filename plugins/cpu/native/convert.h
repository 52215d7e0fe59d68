// Converts rows from one type to another.
#pragma once

#include "simd.h"

// Writes `x`, of any type, to `out`, of a plain one. An f32 `x` may also go to a cache's type.
void convert_row(od_row out, int out_type, od_row x, int type);

// Writes row `row` and head `head` of `table`, packed or not, to `out` as the plain `out_type`.
void read_row(od_row out, int out_type, const od_view *table, int64_t row, int64_t head);
