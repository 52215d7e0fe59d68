// A matmul with a few rows, which is bound by memory. A team of threads takes FEATURES rows of
// the matrix, in neighbouring pieces, for HEIGHT rows of activations. It is a warp, or the
// `whole_block` if the rows are few and long.

#include "matmul.h"

#if INT8
#define STEP PIECE

DEVICE void add_terms(const Row features[FEATURES], const Row rows[HEIGHT], i32 count, i64 first,
                      i64 depth, float sums[HEIGHT * FEATURES]) {
    Piece w[FEATURES];
    UNROLL for (i32 f = 0; f < FEATURES; f++) {
        w[f] = unpack_row(TYPE, features[f].data, depth, is_packed(features[f]), first / PIECE);
    }
    UNROLL for (i32 r = 0; r < HEIGHT; r++) {
        if (r >= count) continue;
        const Piece x = load_activations(rows[r].data, depth, first / PIECE);
        UNROLL for (i32 f = 0; f < FEATURES; f++) {
            i32 sum = 0;
            UNROLL for (i32 i = 0; i < 4; i++) sum = dot4(w[f].quants[i], x.quants[i], sum);
            sums[r * FEATURES + f] += w[f].scale * sum * x.scale;
            if (has_bias(TYPE)) sums[r * FEATURES + f] += w[f].bias * x.bias;
        }
    }
}
#else
#define STEP 8

DEVICE void add_terms(const Row features[FEATURES], const Row rows[HEIGHT], i32 count, i64 first,
                      i64 depth, float sums[HEIGHT * FEATURES]) {
    float w[FEATURES][STEP], x[STEP];
    UNROLL for (i32 f = 0; f < FEATURES; f++) load8(features[f], first, depth, w[f]);
    UNROLL for (i32 r = 0; r < HEIGHT; r++) {
        if (r >= count) continue;
        load8(rows[r], first, depth, x);
        UNROLL for (i32 f = 0; f < FEATURES; f++) {
            UNROLL for (i32 i = 0; i < STEP; i++) sums[r * FEATURES + f] += w[f][i] * x[i];
        }
    }
}
#endif

KERNEL void matvec(MATMUL_PARAMETERS, i32 whole_block) {
    SHARED float scratch[THREADS + WARPS];
    SHARED float totals[HEIGHT * FEATURES][WARPS];
    OPEN_JOB(HEIGHT);
    const i32 warp = thread_index() / WARP, team = whole_block ? THREADS : WARP;
    const i32 member = thread_index() & (team - 1);
    const i64 feature = (whole_block ? tile : tile * WARPS + warp) * FEATURES;

    // A job's rows are neighbours on one axis, since routed ones go to the tiled kernel.
    const Place place = place_of(shape, job.first);
    const Address source = row_of(a, place).data;
    Row features[FEATURES], rows[HEIGHT];
    UNROLL for (i32 f = 0; f < FEATURES; f++) features[f] = FEATURE_ROW(feature + f);
    UNROLL for (i32 r = 0; r < HEIGHT; r++) {
        rows[r] = make_row(source + r * a.s2, a.s3, OD_f32, a.wide);
    }

    float sums[HEIGHT * FEATURES] = {0};
    for (i64 first = member * STEP; first < terms; first += team * STEP) {
        add_terms(features, rows, job.count, first, depth, sums);
    }

    // The sums queue through the first, so that none is indexed at run time.
    for (i32 at = 0; at < job.count * FEATURES; at++) {
        const float sum = warp_sum(scratch, sums[0]);
        if (thread_index() % WARP == 0) totals[at][warp] = sum;
        UNROLL for (i32 i = 1; i < HEIGHT * FEATURES; i++) sums[i - 1] = sums[i];
    }
    sync_block();
    const i64 column = feature + member % FEATURES;
    if (member < job.count * FEATURES && column < shape.n3) {
        float sum = totals[member][warp];
        for (i32 other = 1; whole_block && other < WARPS; other++) sum += totals[member][other];
        AT(float, row_of(out, place).data + member / FEATURES * out.s2 + column * out.s3) = sum;
    }
}
