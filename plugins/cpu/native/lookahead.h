// Prefetching that keeps pace with an inner loop, so that memory and arithmetic overlap.
#pragma once

#include "scalars.h"

// A core reads memory fastest as two streams, each fetched not far ahead. So a product of few rows,
// which waits for memory, takes two panels at once.
enum { MAX_STREAMS = 2, STREAMING_ROWS = 2, STREAMING_LEAD = 768 };

// It moves on by `pace` bytes for each cache line that its loop reads. Any address will do.
typedef struct {
    uintptr_t at, pace;
} lookahead;

// For a loop that reads `from` once, and whatever follows it next.
OD_INLINE lookahead just_ahead(const char *from) {
    return (lookahead){(uintptr_t)from + STREAMING_LEAD, CACHE_LINE};
}

// For loops that between them read `passes` times as many bytes as there are to fetch at `next`.
OD_INLINE lookahead spread_over(uintptr_t next, int64_t passes) {
    return (lookahead){next, (uintptr_t)ceil_div(CACHE_LINE, passes)};
}

OD_INLINE void pass_over(lookahead *l, int64_t bytes) {
    l->at += (uintptr_t)bytes * l->pace / CACHE_LINE;
}

// The loop is about to read `bytes` of each of `streams` that lie `apart`.
OD_INLINE void look_ahead(lookahead *l, int bytes, int streams, int64_t apart) {
    OD_UNROLL
    for (int stream = 0; stream < streams; stream++) {
        OD_UNROLL
        for (int line = 0; line * CACHE_LINE < bytes; line++) {
            prefetch(l->at + (uintptr_t)(stream * apart) + line * l->pace);
        }
    }
    pass_over(l, bytes);
}
