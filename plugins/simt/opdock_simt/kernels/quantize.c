// Rounds activations to int8, as rows of `depth` in `quantized`. A thread takes four neighbours.
//
// If it `gates`, the activations are the `glu` of `x` and `up`, which it also `stores` in `out`.

#include "activations.h"
#include "functions.h"

KERNEL void quantize(GRID, VIEW(x), VIEW(up), VIEW(out), VIEW(quantized), Shape shape, i64 depth,
                     i32 gates, i32 kind, i32 stores) {
    SHARED Quantizer quantizer;
    OPEN(x);
    OPEN(up);
    OPEN(out);
    OPEN(quantized);
    i64 index = THREAD;
    const i64 first = 4 * peel(&index, shape.n3 / 4), stop = first + 4;
    const Place place = place_of(shape, index);
    const bool inside = place.i0 < shape.n0;

    float values[4] = {0}, ups[4];
    if (inside) load4(row_of(x, place), first, stop, values);
    if (inside && gates) {
        load4(row_of(up, place), first, stop, ups);
        UNROLL for (i32 i = 0; i < 4; i++) values[i] = gated(kind, values[i], ups[i]);
        if (stores) store4(row_of(out, place), first, stop, values);
    }
    store_activations(&quantizer, quantized, depth, 4 * THREAD, inside, values);
}
