// `matmul` and `matmul_experts` with many rows. TYPE is that of the weights, whose blocks have
// TYPE_BLOCK values. If that is more than one, the activations come quantized.
//
// `shape` is that of `out`, whose rows are numbered through its three outer axes. A job is up to
// ROWS of those rows that meet the same matrix. A block takes one job, FEATURES of the matrix's
// rows, and one `span` of the depth. Each span has its own `out`, `split_bytes` after the last's.
//
// Every sum adds its terms in the same order whatever the tile, and so has the same bits.

#include "tables.h"
#include "tiles.h"
#include "types.h"
#if TYPE_BLOCK > 1
#include "tiles_int8.h"
#else
#include "tiles_float.h"
#endif

typedef struct {
    i64 matrix; // The index of its batch, or of its expert.
    i64 first;
    i32 count;
} Job;

// With experts, the `route` kernel has written the jobs to `routes`.
DEVICE Job find_job(bool routed, View routes, Shape shape, i64 index) {
    Job job;
    if (routed) {
        job.matrix = ENTRY(i32, routes, index, 0), job.first = ENTRY(i32, routes, index, 1);
        job.count = ENTRY(i32, routes, index, 2);
    } else {
        const i64 start = ROWS * peel(&index, CEIL_DIV(shape.n2, ROWS));
        job.matrix = index, job.first = index * shape.n2 + start;
        job.count = MIN(ROWS, shape.n2 - start);
    }
    return job;
}

DEVICE Address batch_at(Address start, i64 s0, i64 s1, Shape shape, i64 batch) {
    const i64 inner = peel(&batch, shape.n1);
    return start + batch * s0 + inner * s1;
}

DEVICE bool is_finite(float x) { return (float_bits(x) & 0x7f800000u) != 0x7f800000u; }

// Stores the sums, or with `mending` only those whose stored values are not finite.
DEVICE void store_sums(LOCAL const i64 *targets, View out, Operands tile, WarpSums sums,
                       bool mending) {
    const bool in_pairs = out.wide && tile.features == FEATURES && !mending;
    UNROLL for (i32 m = 0; m < ROW_FRAGMENTS; m++) {
        UNROLL for (i32 r = 0; r < LANE_ROWS; r++) {
            if (fragment_row(m) + sum_row(r) >= tile.rows) continue;
            const Address target = out.data + targets[fragment_row(m) + sum_row(r)];
            UNROLL for (i32 n = 0; n < FEATURE_FRAGMENTS; n++) {
                UNROLL for (i32 c = 0; c < LANE_COLUMNS; c++) {
                    const i32 feature = fragment_feature(n) + sum_column(c);
                    const float *own = sums[m][n].at[r] + c;
                    if (!in_pairs && feature < tile.features) {
                        GLOBAL float *at = (GLOBAL float *)(target + feature * out.s3);
                        if (!mending || !is_finite(*at)) *at = *own;
                    } else if (in_pairs && c % 2 == 0) {
                        AT(u64, target + 4 * feature) = float_bits(own[0]) | (u64)float_bits(own[1])
                                                                                 << 32;
                    }
                }
            }
        }
    }
}

MATRIX_KERNEL void matmul(GRID, TABLE(weights), VIEW(a), VIEW(out), VIEW(routes), VIEW(order),
                          Shape shape, i64 depth, i64 jobs, i64 span, i64 split_bytes, i32 routed) {
    SHARED Slice slice;
    // These are offsets, since a compiler forgets which memory a stored pointer points into.
    SHARED i64 sources[ROWS];
    SHARED i64 targets[ROWS];
    OPEN(a);
    OPEN(out);
    OPEN(routes);
    OPEN(order);
    // Neighbouring blocks have the same weights, which they then find in the cache.
    i64 split = BLOCK;
    Job job = find_job(routed, routes, shape, peel(&split, jobs));
    const i64 feature = FEATURES * peel(&split, CEIL_DIV(shape.n3, FEATURES));
    // A job with no expert sums no terms, and one whose expert is in another window has no rows.
    const bool present = !routed || IN_WINDOW(weights, job.matrix);
    job.count = present || ANSWERS_FOR(weights, job.matrix) ? job.count : 0;
    const Address matrix = routed ? TABLE_ROW(weights, present ? job.matrix : weights.first)
                                  : batch_at(weights_0 + weights.offsets[0], weights.s0, weights.s1,
                                             shape, job.matrix);

    Operands tile;
    tile.weights = make_row(matrix + feature * weights.s2, weights.s3, TYPE, weights.wide);
    tile.activations = make_row(a.data, a.s3, OD_f32, a.wide);
    tile.feature_stride = weights.s2, tile.sources = sources;
    tile.rows = job.count, tile.features = MIN(FEATURES, shape.n3 - feature);
    tile.depth = depth, tile.first = split * span;
    tile.stop = present && job.count ? MIN(tile.first + span, depth) : 0;

    if (thread_index() < job.count) {
        const i64 at = job.first + thread_index();
        const Place place = place_of(shape, routed ? ENTRY(i32, order, 0, at) : at);
        sources[thread_index()] = row_of(a, place).data - a.data;
        targets[thread_index()] =
            row_of(out, place).data - out.data + split * split_bytes + feature * out.s3;
    }
    WarpSums sums;
    clear_sums(sums);
#if TYPE_BLOCK > 1
    sync_block();
    add_int8(&slice, tile, sums);
    store_sums(targets, out, tile, sums, false);
#elif MATRIX_UNITS
    // An operand past 65,504 is infinite in f16, and leaves no sum that it touches finite. The
    // block then takes its tile again in f32, for the sake of those sums.
    SHARED bool overflowed;
    if (thread_index() == 0) overflowed = false;
    sync_block();
    add_f16(&slice, tile, sums);
    store_sums(targets, out, tile, sums, false);
    float total = 0.0f;
    EACH_FRAGMENT(m, n) EACH_SUM(r, c) total += sums[m][n].at[r][c];
    if (!is_finite(total)) overflowed = true;
    sync_block();
    if (!overflowed) return;
    clear_sums(sums);
    add_f32(&slice, tile, sums);
    store_sums(targets, out, tile, sums, true);
#else
    sync_block();
    add_f32(&slice, tile, sums);
    store_sums(targets, out, tile, sums, false);
#endif
}
