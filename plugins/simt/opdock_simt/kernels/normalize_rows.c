// `layer_norm` if `centre` is set, and else `rms_norm`, which has no bias.
//
// If it `adds`, it normalizes `x + addend`, and stores that in `sum`. It `stores` the result in
// `out`. With a `depth`, it stores it as int8 in `quantized`, whose rows are that long.
//
// A row has `parts` blocks. Each reads all of it, and they take turns at the slices to store.

#include "activations.h"
#include "norms.h"
#include "rows.h"

#define SLICE (4 * THREADS)
// The slices that a thread loads before it uses any, since a lone row is bound by latency.
#define AHEAD 4

// `values` takes `count` quads, a slice apart.
DEVICE void load_operand(Row x, Row addend, bool adds, i64 first, i64 width, i32 count,
                         float values[][4]) {
    UNROLL for (i32 at = 0; at < count; at++) load4(x, first + at * SLICE, width, values[at]);
    if (!adds) return;
    float others[AHEAD][4];
    UNROLL for (i32 at = 0; at < count; at++) load4(addend, first + at * SLICE, width, others[at]);
    UNROLL for (i32 i = 0; i < 4 * count; i++) values[i / 4][i % 4] += others[i / 4][i % 4];
}

KERNEL void normalize_rows(GRID, VIEW(x), VIEW(addend), VIEW(weight), VIEW(bias), VIEW(sum),
                           VIEW(out), VIEW(quantized), Shape shape, i64 depth, float eps,
                           i32 centre, i32 adds, i32 stores, i32 parts) {
    SHARED Reducer reducer;
    SHARED Quantizer quantizer;
    OPEN(x);
    OPEN(addend);
    OPEN(weight);
    OPEN(bias);
    OPEN(sum);
    OPEN(out);
    OPEN(quantized);
    i64 index = BLOCK;
    const i64 part = peel(&index, parts), width = shape.n3;
    const Place place = place_of(shape, index);
    const Row row = row_of(x, place), other = row_of(addend, place);
    const float mean = centre ? block_sum(&reducer, own_sum(row, width)) / width : 0.0f;

    float squares = 0.0f;
    for (i64 first = 4 * thread_index(); first < width; first += AHEAD * SLICE) {
        float values[AHEAD][4];
        load_operand(row, other, adds, first, width, AHEAD, values);
        UNROLL for (i32 at = 0; at < AHEAD; at++) {
            squares = add_squares(squares, values[at], mean, first + at * SLICE, width);
        }
    }
    const float scale = norm_scale(block_sum(&reducer, squares), width, eps);

    for (i64 start = part * SLICE; start < width; start += parts * SLICE) {
        const i64 first = start + 4 * thread_index();
        float values[4], biases[4];
        load_operand(row, other, adds, first, width, 1, &values);
        if (adds) store4(row_of(sum, place), first, width, values);
        normalize4(values, mean, scale, row_at(weight, 0, 0), first, width);
        if (centre) {
            load4(row_at(bias, 0, 0), first, width, biases);
            UNROLL for (i32 i = 0; i < 4; i++) values[i] += biases[i];
        }
        if (stores) store4(row_of(out, place), first, width, values);
        // PoCL miscompiles this loop if its barriers are under a condition.
        const bool wanted = depth && first < width;
        store_activations(&quantizer, quantized, depth, index * width + first, wanted, values);
    }
}
