// A matmul with many rows. A block takes TILE rows by TILE features, and stages a slice of both
// in shared memory at a time. A thread keeps the sums of OWN_ROWS by OWN_FEATURES.

#include "matmul.h"

#define OWN_ROWS 8
#define OWN_FEATURES 4
// A thread's features are this far apart, so that a warp reads and stores neighbours.
#define ACROSS (TILE / OWN_FEATURES)
// The padding spreads a slice's stores over the banks.
#define PITCH (TILE + 2)

#if INT8
#define SLICE_PIECES 4

typedef struct {
    uint4 quants[SLICE_PIECES][PITCH];
    float scales[SLICE_PIECES][PITCH], biases[SLICE_PIECES][PITCH];
} Slice;

// Stages the piece of `row` that starts at `first`, or zeros.
DEVICE void stage(LOCAL Slice *slice, i32 at, i32 part, Row row, i64 first, i64 depth) {
    Piece piece = {{0}, 0.0f, 0.0f};
    if (first < depth) {
        piece = row.type == OD_f32
                    ? load_activations(row.data, depth, first / PIECE)
                    : unpack_row(TYPE, row.data, depth, is_packed(row), first / PIECE);
    }
    uint4 all;
    all.x = piece.quants[0], all.y = piece.quants[1], all.z = piece.quants[2],
    all.w = piece.quants[3];
    slice->quants[part][at] = all;
    slice->scales[part][at] = piece.scale, slice->biases[part][at] = piece.bias;
}

DEVICE void add_slice(LOCAL const Slice *w, LOCAL const Slice *x, i32 feature, i32 row,
                      float sums[OWN_ROWS][OWN_FEATURES]) {
    const i32 joined = pieces_per_scale(TYPE);
    for (i32 part = 0; part < SLICE_PIECES; part += joined) {
        UNROLL for (i32 r = 0; r < OWN_ROWS; r++) {
            UNROLL for (i32 f = 0; f < OWN_FEATURES; f++) {
                const i32 column = feature + f * ACROSS;
                i32 sum = 0;
                float total = 0.0f;
                UNROLL for (i32 i = 0; i < joined; i++) {
                    const uint4 p = w->quants[part + i][column], q = x->quants[part + i][row + r];
                    sum = dot4(p.w, q.w, dot4(p.z, q.z, dot4(p.y, q.y, dot4(p.x, q.x, sum))));
                    total += x->biases[part + i][row + r];
                }
                sums[r][f] += w->scales[part][column] * sum * x->scales[part][row + r];
                if (has_bias(TYPE)) sums[r][f] += w->biases[part][column] * total;
            }
        }
    }
}
#else
#define SLICE_PIECES 2
#define SLICE_QUADS (SLICE_PIECES * PIECE / 4)

typedef struct {
    float4 quads[SLICE_QUADS][PITCH];
} Slice;

DEVICE void stage(LOCAL Slice *slice, i32 at, i32 part, Row row, i64 first, i64 depth) {
    float values[PIECE];
    load_plain(row, first, depth, values);
    UNROLL for (i32 i = 0; i < 4; i++) slice->quads[4 * part + i][at] = as_quad(values + 4 * i);
}

DEVICE void add_slice(LOCAL const Slice *w, LOCAL const Slice *x, i32 feature, i32 row,
                      float sums[OWN_ROWS][OWN_FEATURES]) {
    for (i32 at = 0; at < SLICE_QUADS; at++) {
        UNROLL for (i32 r = 0; r < OWN_ROWS; r++) {
            UNROLL for (i32 f = 0; f < OWN_FEATURES; f++) {
                sums[r][f] =
                    add_dot(sums[r][f], w->quads[at][feature + f * ACROSS], x->quads[at][row + r]);
            }
        }
    }
}
#endif

KERNEL void matmul(MATMUL_PARAMETERS) {
    SHARED Slice w;
    SHARED Slice x;
    SHARED Address sources[TILE];
    SHARED Address targets[TILE];
    OPEN_JOB(TILE);
    const i32 thread = thread_index(), feature = thread % ACROSS, row = thread / ACROSS * OWN_ROWS;

    if (thread < job.count) {
        const Place place = job_row(mode, order, shape, job, thread);
        sources[thread] = row_of(a, place).data, targets[thread] = row_of(out, place).data;
    }
    sync_block();

    float sums[OWN_ROWS][OWN_FEATURES] = {{0}};
    for (i64 start = 0; start < terms; start += SLICE_PIECES * PIECE) {
        const i32 part = thread % SLICE_PIECES;
        const i64 first = start + part * PIECE;
        for (i32 at = thread / SLICE_PIECES; at < TILE; at += THREADS / SLICE_PIECES) {
            const Address source = sources[MIN(at, job.count - 1)];
            stage(&w, at, part, FEATURE_ROW(tile * TILE + at), first, depth);
            stage(&x, at, part, make_row(source, a.s3, OD_f32, a.wide), first, depth);
        }
        sync_block();
        if (row < job.count) add_slice(&w, &x, feature, row, sums);
        sync_block();
    }

    UNROLL for (i32 r = 0; r < OWN_ROWS; r++) {
        UNROLL for (i32 f = 0; f < OWN_FEATURES; f++) {
            const i64 column = tile * TILE + feature + f * ACROSS;
            if (row + r < job.count && column < shape.n3) {
                AT(float, targets[row + r] + column * out.s3) = sums[r][f];
            }
        }
    }
}
