// A window on a table: up to 16 of its segments, each in a buffer of its own.
//
// OpenCL 1.2 cannot keep a buffer's address in memory, so the segments are parameters.

#include "views.h"

#define SEGMENTS 16

typedef struct {
    i64 offsets[SEGMENTS];
    i64 s0, s1, s2, s3; // As in a Layout. A table has three axes, so its rows are `s1` apart.
    i64 segment_rows;
    i64 first, stop; // The window's rows.
    i64 total;       // The number of rows in the whole table.
    i32 type, wide;
} Window;

#define EACH_SEGMENT(f, t)                                                                         \
    f(t, 0), f(t, 1), f(t, 2), f(t, 3), f(t, 4), f(t, 5), f(t, 6), f(t, 7), f(t, 8), f(t, 9),      \
        f(t, 10), f(t, 11), f(t, 12), f(t, 13), f(t, 14), f(t, 15)
#define SEGMENT_PARAMETER(t, n) Address t##_##n
#define SEGMENT_START(t, n) t##_##n + t.offsets[n]

// Declares the parameters of the Window `t`.
#define TABLE(t) EACH_SEGMENT(SEGMENT_PARAMETER, t), Window t

#define IN_TABLE(t, row) (0 <= (row) && (row) < t.total)
#define IN_WINDOW(t, row) (t.first <= (row) && (row) < t.stop)
// Whether this launch answers for a row. The first window has those that are out of range.
#define ANSWERS_FOR(t, row) (IN_WINDOW(t, row) || (t.first == 0 && !IN_TABLE(t, row)))

// The address of one of the window's segments, and of one of its rows.
#define SEGMENT(t, index) choose_segment(index, EACH_SEGMENT(SEGMENT_START, t))
#define TABLE_ROW(t, row)                                                                          \
    (SEGMENT(t, ((row) - t.first) / t.segment_rows) + ((row) - t.first) % t.segment_rows * t.s1)

// A kernel that finds many rows first moves the addresses to SEGMENTS places of its block's memory,
// which frees their registers. It must synchronize before it uses them.
#define SHARE_SEGMENTS(t, shared)                                                                  \
    if (thread_index() < SEGMENTS) (shared)[thread_index()] = SEGMENT(t, thread_index())
#define SHARED_ROW(t, shared, row)                                                                 \
    ((shared)[(u32)((row) - t.first) / (u32)t.segment_rows] +                                      \
     (u32)((row) - t.first) % (u32)t.segment_rows * t.s1)

// A chain of choices, since an indexed array of addresses would leave the registers.
#define CHOOSE_SEGMENT(t, n) start = index == n ? t##_##n : start
DEVICE Address choose_segment(i32 index, EACH_SEGMENT(SEGMENT_PARAMETER, segment)) {
    Address start = segment_0;
    EACH_SEGMENT(CHOOSE_SEGMENT, segment);
    return start;
}

// A Row of the table's type.
#define ROW_IN(t, address) make_row(address, t.s3, t.type, t.wide)
