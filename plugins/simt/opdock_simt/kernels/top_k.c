// A block takes a row. Each thread offers the best of its share, and finds its next if that wins.

#include "views.h"

#define TEAMS 16
#define SIGN 0x80000000u

DEVICE float value_at(Row row, u32 index) {
    const float x = ELEMENT(float, row, index);
    return x != x ? NEGATIVE_INFINITY : x;
}

// A sort key, which orders by value and then by lower index. No key is 0.
DEVICE u64 key_of(float x, u32 index) {
    const u32 bits = x == 0.0f ? 0 : float_bits(x);
    return (u64)(bits & SIGN ? ~bits : bits | SIGN) << 32 | ~index;
}

DEVICE u64 best_below(Row row, i64 width, u64 limit) {
    u64 best = 0;
    for (i64 index = thread_index(); index < width; index += THREADS) {
        const u64 key = key_of(value_at(row, index), index);
        if (key < limit) best = MAX(best, key);
    }
    return best;
}

KERNEL void top_k(GRID, VIEW(x), VIEW(values), VIEW(indices), Shape shape, i32 k) {
    SHARED u64 offers[THREADS];
    SHARED u64 finalists[TEAMS];
    OPEN(x);
    OPEN(values);
    OPEN(indices);
    const i32 thread = thread_index();
    const Place place = place_of(shape, BLOCK);
    const Row row = row_of(x, place);

    offers[thread] = best_below(row, shape.n3, ~(u64)0);
    for (i32 rank = 0; rank < k; rank++) {
        sync_block();
        if (thread < TEAMS) {
            u64 best = 0;
            for (i32 at = thread; at < THREADS; at += TEAMS) best = MAX(best, offers[at]);
            finalists[thread] = best;
        }
        sync_block();
        u64 winner = 0;
        for (i32 team = 0; team < TEAMS; team++) winner = MAX(winner, finalists[team]);
        if (offers[thread] == winner) {
            const u32 index = ~(u32)winner;
            ELEMENT(float, row_of(values, place), rank) = value_at(row, index);
            ELEMENT(i32, row_of(indices, place), rank) = index;
            offers[thread] = best_below(row, shape.n3, winner);
        }
    }
}
