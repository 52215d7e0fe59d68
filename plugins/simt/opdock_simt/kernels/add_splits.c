// Adds up, in order, what the spans of a split `matmul` have left. `parts` is [splits, rows,
// features], as is `shape`. A thread takes four neighbours.

#include "views.h"

KERNEL void add_splits(GRID, VIEW(parts), VIEW(out), Shape shape) {
    OPEN(parts);
    OPEN(out);
    i64 row = THREAD;
    const i64 first = 4 * peel(&row, CEIL_DIV(shape.n3, 4));
    if (row >= shape.n2) return;

    float sums[4] = {0}, part[4];
    for (i32 split = 0; split < shape.n1; split++) {
        load4(row_at(parts, split, row), first, shape.n3, part);
        UNROLL for (i32 i = 0; i < 4; i++) sums[i] += part[i];
    }
    store4(row_at(out, 0, row), first, shape.n3, sums);
}
