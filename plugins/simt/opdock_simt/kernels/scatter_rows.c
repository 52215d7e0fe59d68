// A thread takes 32 values of one head of a row, which is a block. The shape is that of `rows`.

#include "tables.h"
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

KERNEL void scatter_rows(GRID, TABLE(table), VIEW(ids), VIEW(rows), Shape shape) {
    OPEN(ids);
    OPEN(rows);
    i64 index = THREAD;
    const i64 run = peel(&index, CEIL_DIV(shape.n3, RUN)), head = peel(&index, shape.n2);
    if (index >= shape.n1) return;
    const i32 id = ENTRY(i32, ids, 0, index);
    if (!IN_WINDOW(table, id)) return;

    const Row source = row_at(rows, index, head);
    const Row target = ROW_IN(table, TABLE_ROW(table, id) + head * table.s2);
    float values[RUN];
    UNROLL for (i32 i = 0; i < RUN; i += 4) load4(source, run * RUN + i, shape.n3, values + i);
    if (!OD_IS_PLAIN(table.type)) {
        store_block(table.type, target.data + run * target.step, values);
    } else {
        UNROLL for (i32 i = 0; i < RUN; i += 8) store8(target, run * RUN + i, shape.n3, values + i);
    }
}
