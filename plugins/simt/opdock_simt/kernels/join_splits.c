// Joins what `attention` left for each split. A thread takes one element of `out`.
//
// `shape` is that of `sums`: [splits, tokens, heads, width]. A row of `totals` starts with the
// split's top score and total weight.

#include "views.h"

KERNEL void join_splits(GRID, VIEW(sums), VIEW(totals), VIEW(out), Shape shape) {
    OPEN(sums);
    OPEN(totals);
    OPEN(out);
    i64 index = THREAD;
    const i64 column = peel(&index, shape.n3);
    Place place = place_of(shape, index);
    if (place.i0 > 0) return;

    float top = LOWEST, total = 0.0f, sum = 0.0f;
    for (place.i0 = 0; place.i0 < shape.n0; place.i0++) {
        top = fmax(top, ELEMENT(float, row_of(totals, place), 0));
    }
    for (place.i0 = 0; place.i0 < shape.n0; place.i0++) {
        const Row split = row_of(totals, place);
        const float factor = exp(ELEMENT(float, split, 0) - top);
        total += factor * ELEMENT(float, split, 1);
        sum += factor * ELEMENT(float, row_of(sums, place), column);
    }
    ELEMENT(float, row_at(out, place.i1, place.i2), column) = sum / fmax(total, 0.5f);
}
