// Rounds activations to int8. A thread takes a block.

#include "activations.h"

#define SMALLEST_NORMAL bits_float(0x00800000u)

KERNEL void quantize(GRID, VIEW(x), VIEW(out), Shape shape) {
    OPEN(x);
    OPEN(out);
    i64 index = THREAD;
    const i64 first = ACTIVATION_BLOCK * peel(&index, shape.n3 / ACTIVATION_BLOCK);
    const Place place = place_of(shape, index);
    if (place.i0 >= shape.n0) return;

    float values[ACTIVATION_BLOCK], peak = 0.0f;
    UNROLL for (i32 i = 0; i < ACTIVATION_BLOCK; i += 4) {
        load4(row_of(x, place), first + i, first + i + 4, values + i);
    }
    UNROLL for (i32 i = 0; i < ACTIVATION_BLOCK; i++) peak = fmax(peak, fabs(values[i]));
    // This multiplies, since a GPU's division need not give 1 for 127 / 127.
    const float scale = peak * (1.0f / 127.0f);
    const float inverse = scale >= SMALLEST_NORMAL ? 1.0f / scale : 0.0f;

    const Row row = make_row(row_of(out, place).data, 4, OD_i32, 1);
    UNROLL for (i32 start = 0; start < ACTIVATION_BLOCK; start += PIECE) {
        u32 words[4] = {0};
        i32 sum = 0;
        UNROLL for (i32 i = 0; i < PIECE; i++) {
            const i32 quant = (i32)fmax(rint(values[start + i] * inverse), -127.0f);
            words[i / 4] |= (u32)(quant & 255) << 8 * (i % 4);
            sum += quant;
        }
        const i64 piece = (first + start) / PIECE;
        store_words(row, 4 * piece, 4 * piece + 4, words);
        GLOBAL float *factors = piece_factors(row.data, shape.n3, piece);
        factors[0] = scale, factors[1] = scale * sum;
    }
}
