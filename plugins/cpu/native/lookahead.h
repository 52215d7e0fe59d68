// Prefetching that keeps pace with an inner loop, so that memory and arithmetic overlap.
#pragma once

#include "scalars.h"

// A core reads memory fastest as two streams, each fetched not far ahead. So a matmul of few rows,
// which waits for memory, takes two panels at once.
enum { MAX_STREAMS = 2, STREAMING_ROWS = 2, STREAMING_LEAD = 768 };

// A prefetch cursor. It moves on by `pace` bytes for each cache line that a stream of its loop
// reads. A second stream's place is `apart` bytes on. The address need not be valid.
typedef struct {
    uintptr_t at, pace, apart;
} lookahead;

// For a loop that reads `from` once, and whatever follows it next.
OD_INLINE lookahead just_ahead(const char *from, int64_t apart) {
    return (lookahead){(uintptr_t)from + STREAMING_LEAD, CACHE_LINE, (uintptr_t)apart};
}

// For loops that between them read `passes` times as many bytes as there are to fetch at `next`.
OD_INLINE lookahead spread_over(uintptr_t next, int64_t passes) {
    return (lookahead){next, (uintptr_t)ceil_div(CACHE_LINE, passes), 0};
}

OD_INLINE uintptr_t advance_for(const lookahead *l, int64_t bytes) {
    return (uintptr_t)bytes * l->pace / CACHE_LINE;
}

OD_INLINE void pass_over(lookahead *l, int64_t bytes) { l->at += advance_for(l, bytes); }

// The second-level cache can wait for more lines at once, which is what streaming needs.
OD_INLINE cache_level level_for(int rows) {
    return rows <= STREAMING_ROWS ? SECOND_LEVEL : FIRST_LEVEL;
}

// Prefetches for a loop that is about to read `bytes` of each of `streams`.
OD_INLINE void look_ahead(lookahead *l, int bytes, int streams, cache_level level) {
    OD_UNROLL
    for (int stream = 0; stream < streams; stream++) {
        OD_UNROLL
        for (int line = 0; line * CACHE_LINE < bytes; line++) {
            prefetch(l->at + stream * l->apart + line * l->pace, level);
        }
    }
    pass_over(l, bytes);
}
