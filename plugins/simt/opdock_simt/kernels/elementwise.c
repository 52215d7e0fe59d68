// `unary`, `binary`, `where` and `glu`. A thread takes four neighbours in a row.

#include "functions.h"
#include "views.h"

enum { UNARY, GLU, BINARY_FLOAT, BINARY_INTEGER, WHERE };
enum { ADD, SUB, MUL, DIV, LARGER, SMALLER, EQ, LT, LE };

DEVICE u32 binary_float(i32 kind, float a, float b) {
    switch (kind) {
    case ADD: return float_bits(a + b);
    case SUB: return float_bits(a - b);
    case MUL: return float_bits(a * b);
    case DIV: return float_bits(a / b);
    case LARGER: return float_bits(fmax(a, b));
    case SMALLER: return float_bits(fmin(a, b));
    case EQ: return a == b;
    case LT: return a < b;
    default: return a <= b;
    }
}

// Unsigned, so that it wraps.
DEVICE u32 binary_integer(i32 kind, u32 a, u32 b) {
    switch (kind) {
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case LARGER: return (i32)a > (i32)b ? a : b;
    case SMALLER: return (i32)a < (i32)b ? a : b;
    case EQ: return a == b;
    case LT: return (i32)a < (i32)b;
    default: return (i32)a <= (i32)b;
    }
}

DEVICE u32 apply(i32 op, i32 kind, u32 a, u32 b, u32 c) {
    if (op == WHERE) return a ? b : c;
    if (op == BINARY_INTEGER) return binary_integer(kind, a, b);
    if (op == BINARY_FLOAT) return binary_float(kind, bits_float(a), bits_float(b));
    return float_bits(gated(kind, bits_float(a), op == GLU ? bits_float(b) : 1.0f));
}

KERNEL void elementwise(GRID, VIEW(a), VIEW(b), VIEW(c), VIEW(out), Shape shape, i32 op, i32 kind) {
    OPEN(a);
    OPEN(b);
    OPEN(c);
    OPEN(out);
    i64 index = THREAD;
    const i64 first = 4 * peel(&index, CEIL_DIV(shape.n3, 4));
    const Place place = place_of(shape, index);
    if (place.i0 >= shape.n0) return;

    u32 x[4], y[4] = {0}, z[4] = {0};
    load_words(row_of(a, place), first, shape.n3, x);
    if (op != UNARY) load_words(row_of(b, place), first, shape.n3, y);
    if (op == WHERE) load_words(row_of(c, place), first, shape.n3, z);
    UNROLL for (i32 i = 0; i < 4; i++) x[i] = apply(op, kind, x[i], y[i], z[i]);
    store_words(row_of(out, place), first, shape.n3, x);
}
