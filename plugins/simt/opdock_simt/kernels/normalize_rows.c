// `layer_norm` if `centre` is set, and else `rms_norm`, which has no bias.

#include "rows.h"

KERNEL void normalize_rows(GRID, VIEW(x), VIEW(weight), VIEW(bias), VIEW(out), Shape shape,
                           float eps, i32 centre) {
    SHARED Reducer reducer;
    OPEN(x);
    OPEN(weight);
    OPEN(bias);
    OPEN(out);
    const Place place = place_of(shape, BLOCK);
    const Row row = row_of(x, place);
    const i64 width = shape.n3;
    const float mean = centre ? block_sum(&reducer, own_sum(row, width)) / width : 0.0f;

    float squares = 0.0f, values[4];
    EACH_QUAD(first, width) {
        load4(row, first, width, values);
        UNROLL for (i32 i = 0; i < 4; i++) {
            if (first + i < width) squares += (values[i] - mean) * (values[i] - mean);
        }
    }
    const float scale = rsqrt(block_sum(&reducer, squares) / width + eps);

    EACH_QUAD(first, width) {
        float weights[4], biases[4] = {0};
        load4(row, first, width, values);
        load4(row_at(weight, 0, 0), first, width, weights);
        if (centre) load4(row_at(bias, 0, 0), first, width, biases);
        UNROLL for (i32 i = 0; i < 4; i++) {
            values[i] = (values[i] - mean) * scale * weights[i] + biases[i];
        }
        store4(row_of(out, place), first, width, values);
    }
}
