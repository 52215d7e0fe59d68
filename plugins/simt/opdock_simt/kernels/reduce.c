#include "rows.h"

KERNEL void reduce(GRID, VIEW(x), VIEW(out), Shape shape, i32 largest) {
    SHARED Reducer reducer;
    OPEN(x);
    OPEN(out);
    const Place place = place_of(shape, BLOCK);
    const Row row = row_of(x, place);
    const float result = largest ? block_max(&reducer, own_max(row, shape.n3))
                                 : block_sum(&reducer, own_sum(row, shape.n3));
    if (thread_index() == 0) AT(float, row_of(out, place).data) = result;
}
