// Stores to a table of any cache type, in runs of 32 values, which is a block.

#include "types.h"

#define RUN 32

// Stores a scale, and gives the inverse of what was stored.
DEVICE float store_scale(Address block, float scale) {
    const u32 bits = float_to_half(scale);
    const float stored = half_to_float(bits);
    AT(u16, block) = bits;
    return stored != 0.0f ? 1.0f / stored : 0.0f;
}

DEVICE u32 nearest(float x, float least, float most) {
    return (i32)fmin(fmax(rint(x), least), most);
}

DEVICE void store_block(i32 type, Address block, const float values[RUN]) {
    float least = 0.0f, most = 0.0f;
    UNROLL for (i32 i = 0; i < RUN; i++) {
        least = fmin(least, values[i]), most = fmax(most, values[i]);
    }
    const float peak = most > -least ? most : least;
    GLOBAL u16 *pairs = (GLOBAL u16 *)block + 1;
    if (type == OD_q8_0) {
        const float inverse = store_scale(block, fabs(peak) / 127.0f);
        UNROLL for (i32 i = 0; i < RUN; i += 2) {
            pairs[i / 2] = (nearest(values[i] * inverse, -127.0f, 127.0f) & 255) |
                           nearest(values[i + 1] * inverse, -127.0f, 127.0f) << 8;
        }
    } else {
        const float inverse = store_scale(block, peak * -0.125f);
        u32 quants[RUN];
        UNROLL for (i32 i = 0; i < RUN; i++) quants[i] =
            nearest(values[i] * inverse, -8.0f, 7.0f) + 8;
        UNROLL for (i32 i = 0; i < PIECE; i += 2) {
            pairs[i / 2] = quants[i] | quants[i + PIECE] << 4 | quants[i + 1] << 8 |
                           quants[i + PIECE + 1] << 12;
        }
    }
}

// Stores the run of this number, of a row that has `width` values.
DEVICE void store_run(Row row, i64 run, i64 width, const float values[RUN]) {
    if (!OD_IS_PLAIN(row.type)) {
        store_block(row.type, row.data + run * row.step, values);
    } else {
        UNROLL for (i32 i = 0; i < RUN; i += 8) store8(row, run * RUN + i, width, values + i);
    }
}
