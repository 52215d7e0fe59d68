// For kernels in which a block takes a row of f32, and each thread four neighbours at a time.

#include "views.h"

#define EACH_QUAD(first, width)                                                                    \
    for (i64 first = 4 * thread_index(); first < width; first += 4 * THREADS)

typedef struct {
    float scratch[THREADS + WARPS], warps[WARPS];
} Reducer;

DEVICE void share(LOCAL Reducer *reducer, float of_warp) {
    sync_block(); // The last reduction may still be read.
    if (thread_index() % WARP == 0) reducer->warps[thread_index() / WARP] = of_warp;
    sync_block();
}

DEVICE float block_sum(LOCAL Reducer *reducer, float x) {
    share(reducer, warp_sum(reducer->scratch, x));
    float sum = 0.0f;
    UNROLL for (i32 warp = 0; warp < WARPS; warp++) sum += reducer->warps[warp];
    return sum;
}

DEVICE float block_max(LOCAL Reducer *reducer, float x) {
    share(reducer, warp_max(reducer->scratch, x));
    UNROLL for (i32 warp = 0; warp < WARPS; warp++) x = fmax(x, reducer->warps[warp]);
    return x;
}

// The sum of this thread's share of a row.
DEVICE float own_sum(Row row, i64 width) {
    float sum = 0.0f, x[4];
    EACH_QUAD(first, width) {
        load4(row, first, width, x);
        sum += x[0] + x[1] + x[2] + x[3];
    }
    return sum;
}

DEVICE float own_max(Row row, i64 width) {
    float top = NEGATIVE_INFINITY, x[4];
    EACH_QUAD(first, width) {
        load4(row, first, width, x);
        UNROLL for (i32 i = 0; i < 4; i++) top = first + i < width ? fmax(top, x[i]) : top;
    }
    return top;
}
