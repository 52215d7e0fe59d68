// A thread takes a piece of a row.

#include "types.h"

KERNEL void copy(GRID, VIEW(x), VIEW(out), Shape shape) {
    OPEN(x);
    OPEN(out);
    i64 index = THREAD;
    const i64 first = PIECE * peel(&index, CEIL_DIV(shape.n3, PIECE));
    const Place place = place_of(shape, index);
    if (place.i0 >= shape.n0) return;

    float values[PIECE];
    load_piece(row_of(x, place), first, shape.n3, values);
    if (x.type == OD_i32 && out.type == OD_f32) {
        UNROLL for (i32 i = 0; i < PIECE; i++) values[i] = (i32)float_bits(values[i]);
    }
    store_plain(row_of(out, place), first, shape.n3, values);
}
