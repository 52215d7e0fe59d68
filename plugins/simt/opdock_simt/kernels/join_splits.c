// Joins what `attention` left for each split, and adds any sinks. A thread takes one element of
// `out`, which may be where the sums of a lone split are.
//
// `shape` is that of `sums`: [splits, tokens, heads, width]. A row of `totals` starts with the
// split's top score and total weight.

#include "views.h"

KERNEL void join_splits(GRID, VIEW(sums), VIEW(totals), VIEW(sinks), VIEW(out), Shape shape,
                        i32 has_sinks) {
    OPEN(sums);
    OPEN(totals);
    OPEN(sinks);
    OPEN(out);
    i64 index = THREAD;
    const i64 column = peel(&index, shape.n3);
    Place place = place_of(shape, index);
    if (place.i0 > 0) return;

    const float sink = has_sinks ? ENTRY(float, sinks, 0, place.i2) : LOWEST;
    float top = sink, total = 0.0f, sum = 0.0f;
    for (place.i0 = 0; place.i0 < shape.n0; place.i0++) {
        top = fmax(top, ELEMENT(float, row_of(totals, place), 0));
    }
    for (place.i0 = 0; place.i0 < shape.n0; place.i0++) {
        const Row split = row_of(totals, place);
        const float factor = exp(ELEMENT(float, split, 0) - top);
        total += factor * ELEMENT(float, split, 1);
        sum += factor * ELEMENT(float, row_of(sums, place), column);
    }
    if (has_sinks) total += exp(sink - top);
    ELEMENT(float, row_at(out, place.i1, place.i2), column) = sum / fmax(total, 0.5f);
}
