#include "rows.h"

KERNEL void softmax(GRID, VIEW(x), VIEW(out), Shape shape) {
    SHARED Reducer reducer;
    OPEN(x);
    OPEN(out);
    const Place place = place_of(shape, BLOCK);
    const Row row = row_of(x, place);
    const i64 width = shape.n3;
    const float top = fmax(block_max(&reducer, own_max(row, width)), LOWEST);

    float sum = 0.0f, values[4];
    EACH_QUAD(first, width) {
        load4(row, first, width, values);
        UNROLL for (i32 i = 0; i < 4; i++) sum += first + i < width ? exp(values[i] - top) : 0.0f;
    }
    // The largest weight is 1, so only a wholly masked row sums to less than a half.
    const float total = fmax(block_sum(&reducer, sum), 0.5f);

    EACH_QUAD(first, width) {
        load4(row, first, width, values);
        UNROLL for (i32 i = 0; i < 4; i++) values[i] = exp(values[i] - top) / total;
        store4(row_of(out, place), first, width, values);
    }
}
