// A block makes the list of one span of a row. An element's rank is the count of those that beat
// it.
//
// Counting is quadratic, so a long span is sifted first. Its elements are dealt into GROUPS groups,
// and none that is below the k-th best of the groups' maxima can be in the list. That leaves about
// 1.4 k of them at most on random data, and never more than the elements of k groups.

#include "ranking.h"

#define GROUPS (2 * THREADS)
#define GROUP_SIZE 16
#define OWN (2 * GROUP_SIZE)
// The planner gives a span of over GROUPS elements only with a `k` up to this.
#define MOST_SIFTED 128

typedef struct {
    u64 keys[MOST_SIFTED * GROUP_SIZE];
    u64 threshold;
    i32 counts[THREADS];
} Sieve;

// A sort key, which orders by value and then by lower place in the span.
DEVICE u64 key_of(u32 order, u32 place) { return (u64)order << 32 | ~place; }

DEVICE i32 rank_among(LOCAL const u64 *keys, i32 count, u64 key) {
    i32 rank = 0;
    for (i32 at = 0; at < count; at++) rank += keys[at] > key;
    return rank;
}

// Leaves in `keys` those of the span's elements that may be in the list, and gives their count.
DEVICE i32 sift(LOCAL Sieve *sieve, Row span, i32 size, i32 k) {
    const i32 thread = thread_index();
    u32 orders[OWN];
    UNROLL for (i32 i = 0; i < OWN; i++) {
        orders[i] = ELEMENT(u32, span, MIN(i * THREADS + thread, size - 1));
    }
    u64 maxima[2] = {0, 0};
    UNROLL for (i32 i = 0; i < OWN; i++) {
        orders[i] = i * THREADS + thread < size ? order_of(without_nan(orders[i])) : 0;
        maxima[i % 2] = MAX(maxima[i % 2], key_of(orders[i], i * THREADS + thread));
    }
    UNROLL for (i32 i = 0; i < 2; i++) sieve->keys[i * THREADS + thread] = maxima[i];
    sync_block();
    UNROLL for (i32 i = 0; i < 2; i++) {
        if (rank_among(sieve->keys, GROUPS, maxima[i]) == k - 1) sieve->threshold = maxima[i];
    }
    sync_block();

    const u64 threshold = sieve->threshold;
    i32 kept = 0, before = 0, count = 0;
    UNROLL for (i32 i = 0; i < OWN; i++) {
        kept += key_of(orders[i], i * THREADS + thread) >= threshold;
    }
    sieve->counts[thread] = kept;
    sync_block();
    for (i32 other = 0; other < THREADS; other++) {
        if (other == thread) before = count;
        count += sieve->counts[other];
    }
    UNROLL for (i32 i = 0; i < OWN; i++) {
        const u64 key = key_of(orders[i], i * THREADS + thread);
        if (key >= threshold) sieve->keys[before++] = key;
    }
    return count;
}

KERNEL void top_k_select(GRID, VIEW(x), VIEW(values), VIEW(indices), Shape shape, i64 k, i64 span) {
    SHARED Sieve sieve;
    OPEN(x);
    OPEN(values);
    OPEN(indices);
    i64 index = BLOCK;
    const i64 list = peel(&index, CEIL_DIV(shape.n3, span)), first = list * span;
    const Place place = place_of(shape, index);
    Row row = row_of(x, place);
    row.data += first * row.step;

    i32 count = MIN(span, shape.n3 - first);
    if (count > GROUPS) {
        count = sift(&sieve, row, count, k);
    } else {
        for (i32 at = thread_index(); at < count; at += THREADS) {
            sieve.keys[at] = key_of(order_of(without_nan(ELEMENT(u32, row, at))), at);
        }
    }
    sync_block();

    for (i32 at = thread_index(); at < count; at += THREADS) {
        const u32 chosen = ~(u32)sieve.keys[at], bits = without_nan(ELEMENT(u32, row, chosen));
        const i32 rank = rank_among(sieve.keys, count, sieve.keys[at]);
        if (rank < k) {
            const i64 entry = list * MIN(k, span) + rank;
            ELEMENT(u32, row_of(values, place), entry) = bits;
            ELEMENT(i32, row_of(indices, place), entry) = first + chosen;
        }
    }
}
