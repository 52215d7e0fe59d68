// Follows a library's matmul of f16 operands. An operand past 65,504 became infinite there, and so
// left no result that it touched finite. This takes those sums again in f32. A thread checks one.

#include "types.h"

#define EXPONENT_BITS 0x7f800000u

DEVICE float exact_dot(Row a, Row b, i64 width) {
    float sum = 0.0f;
    for (i64 first = 0; first < width; first += PIECE) {
        float x[PIECE], w[PIECE];
        load4(a, first, width, x);
        UNROLL for (i32 i = 4; i < PIECE; i += 4) load4(a, first + i, width, x + i);
        load_piece(b, first, width, w);
        UNROLL for (i32 i = 0; i < PIECE; i++) sum += x[i] * w[i];
    }
    return sum;
}

KERNEL void repair(GRID, VIEW(a), VIEW(b), VIEW(out), Shape shape, i64 width) {
    OPEN(a);
    OPEN(b);
    OPEN(out);
    i64 row = THREAD;
    const i64 column = peel(&row, shape.n3);
    if (row >= shape.n2) return;

    if ((ENTRY(u32, out, row, column) & EXPONENT_BITS) == EXPONENT_BITS)
        ENTRY(float, out, row, column) = exact_dot(row_at(a, 0, row), row_at(b, 0, column), width);
}
