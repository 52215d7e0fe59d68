// What the kernels of `matmul` and `matmul_experts` share. TYPE is that of the weights, and INT8
// says that it has blocks, so that the activations come quantized.
//
// `shape` is that of `out`, whose rows are numbered through its three outer axes. A job is a few
// of those rows that meet the same matrix. A block takes one job and some of the matrix's rows,
// which are the features.

#include "activations.h"
#include "tables.h"
#include "types.h"

enum {
    BATCHED, // Neighbouring rows of one batch of a `matmul`.
    SINGLE,  // One row, whose expert is in `routes`, the op's ids.
    ROUTED,  // What the `route` kernel wrote to `routes` and `order`.
};

#define MATMUL_PARAMETERS                                                                          \
    GRID, TABLE(weights), VIEW(a), VIEW(out), VIEW(routes), VIEW(order), Shape shape, i64 depth,   \
        i64 jobs, i32 mode

typedef struct {
    i64 matrix; // The index of its batch, or of its expert.
    i64 first;
    i32 count;
} Job;

DEVICE Job find_job(i32 mode, View routes, Shape shape, i64 index, i32 height) {
    Job job;
    if (mode == BATCHED) {
        const i64 start = height * peel(&index, CEIL_DIV(shape.n2, height));
        job.matrix = index, job.first = index * shape.n2 + start;
        job.count = MIN(height, shape.n2 - start);
    } else if (mode == SINGLE) {
        job.first = index, job.count = 1;
        const i64 slot = peel(&index, shape.n2);
        job.matrix = ENTRY(i32, routes, index, slot);
    } else {
        job.matrix = ENTRY(i32, routes, index, 0), job.first = ENTRY(i32, routes, index, 1);
        job.count = ENTRY(i32, routes, index, 2);
    }
    return job;
}

DEVICE Place job_row(i32 mode, View order, Shape shape, Job job, i32 at) {
    return place_of(shape, mode == ROUTED ? ENTRY(i32, order, 0, job.first + at) : job.first + at);
}

DEVICE Address batch_at(Address start, i64 s0, i64 s1, Shape shape, Job job) {
    const i64 inner = peel(&job.matrix, shape.n1);
    return start + job.matrix * s0 + inner * s1;
}

// Declares `job`, its `matrix`, the number of the block's `tile` of features, and the `terms` to
// sum. A job with no expert sums none, and one whose expert is in another window has no rows.
#define OPEN_JOB(height)                                                                           \
    OPEN(a);                                                                                       \
    OPEN(out);                                                                                     \
    OPEN(routes);                                                                                  \
    OPEN(order);                                                                                   \
    i64 tile = BLOCK;                                                                              \
    Job job = find_job(mode, routes, shape, peel(&tile, jobs), height);                            \
    const bool present = mode == BATCHED || IN_WINDOW(weights, job.matrix);                        \
    job.count = present || ANSWERS_FOR(weights, job.matrix) ? job.count : 0;                       \
    const i64 terms = present && job.count ? depth : 0;                                            \
    const Address matrix =                                                                         \
        mode == BATCHED                                                                            \
            ? batch_at(weights_0 + weights.offsets[0], weights.s0, weights.s1, shape, job)         \
            : TABLE_ROW(weights, present ? job.matrix : weights.first)

// A feature past the last reads the last, and is not stored.
#define FEATURE_ROW(feature)                                                                       \
    make_row(matrix + MIN(feature, shape.n3 - 1) * weights.s2, weights.s3, TYPE, weights.wide)
