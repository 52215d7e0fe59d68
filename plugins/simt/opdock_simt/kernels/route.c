// Sorts the rows of `matmul_experts` by expert into `order`, and cuts them into jobs of `height`.
//
// A block takes an expert, and the last block the ids that name none. Expert e, whose rows start at
// s, has the jobs from s / height + e up to the next one's first. That is always enough, so no
// block needs another's count. A job is (expert, first, count), and spare ones are empty.

#include "views.h"

DEVICE i32 expert_of(View ids, i32 slots, i32 row, i32 experts) {
    const i32 id = ENTRY(i32, ids, row / slots, row % slots);
    return 0 <= id && id < experts ? id : experts;
}

KERNEL void route(GRID, VIEW(ids), VIEW(order), VIEW(jobs), i32 rows, i32 slots, i32 experts,
                  i32 height) {
    SHARED i32 lower[THREADS];
    SHARED i32 equal[THREADS];
    OPEN(ids);
    OPEN(order);
    OPEN(jobs);
    const i32 thread = thread_index(), expert = BLOCK, share = CEIL_DIV(rows, THREADS);
    const i32 from = thread * share, to = MIN(from + share, rows);

    i32 below = 0, same = 0;
    for (i32 row = from; row < to; row++) {
        const i32 id = expert_of(ids, slots, row, experts);
        below += id < expert, same += id == expert;
    }
    lower[thread] = below, equal[thread] = same;
    sync_block();

    i32 start = 0, count = 0, before = 0;
    for (i32 other = 0; other < THREADS; other++) {
        start += lower[other], count += equal[other];
        before += other < thread ? equal[other] : 0;
    }
    for (i32 row = from; row < to; row++) {
        if (expert_of(ids, slots, row, experts) == expert)
            ENTRY(i32, order, 0, start + before++) = row;
    }
    for (i32 at = thread; at <= (start + count) / height - start / height; at += THREADS) {
        const i32 job = start / height + expert + at;
        ENTRY(i32, jobs, job, 0) = expert;
        ENTRY(i32, jobs, job, 1) = start + at * height;
        ENTRY(i32, jobs, job, 2) = MAX(0, MIN(height, count - at * height));
    }
}
