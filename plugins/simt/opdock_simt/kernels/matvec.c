// Up to three matmuls of one operand with few rows, which are bound by memory.
//
// A job is up to HEIGHT neighbouring rows of activations. A team of threads takes one job and
// FEATURES rows of one member's matrix. In each turn of its loop, a thread takes SHARE values of
// each of those rows.
//
// The weights are of TYPE or of OTHER_TYPE, packed if they can be, and all rows are aligned.
// Without a TYPE the kernel takes any type and layout, slowly. INT8 says that the weights have
// blocks, so that the activations come quantized.

#include "activations.h"
#include "types.h"

#ifdef TYPE
#define ALIGNED 1
#else
#define ALIGNED 0
#endif

typedef struct {
    Row features[FEATURES];
    Row activations; // The first of the job's `count` rows, which are `pitch` bytes apart.
    i64 pitch, depth;
    i32 count;
} Operands;

DEVICE Row activation_row(const Operands *given, i32 r) {
    Row row = given->activations;
    row.data += r * given->pitch;
    return row;
}

#if INT8
#define PIECES (SHARE / PIECE)

// How far apart a thread's pieces are. Those that lie in the same bytes are then loaded once.
DEVICE u32 piece_gap(i32 type) {
    const u32 entwined = type == OD_q2_k || type == OD_q3_k || type == OD_q6_k ? 8
                         : type == OD_q4_k || type == OD_q5_k                  ? 4
                                                                               : 1;
    return ALIGNED ? MAX(entwined / PIECES, 1) : 1;
}

DEVICE i32 add_products(Piece w, Piece x, i32 sum) {
    UNROLL for (i32 i = 0; i < 4; i++) sum = dot4(w.quants[i], x.quants[i], sum);
    return sum;
}

DEVICE void add_share(i32 type, const Operands *given, u32 share, float sums[HEIGHT][FEATURES]) {
    const u32 gap = piece_gap(type);
    const u64 first = (u64)(share / gap) * (gap * PIECES) + share % gap;
    const i32 joined = gap == 1 ? MIN(pieces_per_scale(type), PIECES) : 1;
    Piece w[FEATURES][PIECES];
    UNROLL for (i32 f = 0; f < FEATURES; f++) {
        const Row row = given->features[f];
        UNROLL for (i32 p = 0; p < PIECES; p++) {
            w[f][p] = unpack_uncentred(type, row.data, given->depth, ALIGNED || is_packed(row),
                                       first, p * gap);
        }
    }

    // The zero point's part of a sum is the same for every feature. It is exact, as it must be,
    // since the two parts may cancel.
    const u32 minus = (-zero_point(type) & 255) * EACH_BYTE;
    const Piece zero = {{minus, minus, minus, minus}, 0.0f, 0.0f};
    UNROLL for (i32 r = 0; r < HEIGHT; r++) {
        if (r > 0 && r >= given->count) continue;
        Piece x[PIECES];
        UNROLL for (i32 p = 0; p < PIECES; p++) {
            x[p] = load_activations(activation_row(given, r).data, given->depth, first + p * gap);
        }
        UNROLL for (i32 p = 0; p < PIECES; p += joined) {
            i32 offset = 0;
            UNROLL for (i32 i = p; i < p + joined; i++) {
                if (minus) offset = add_products(zero, x[i], offset);
            }
            const float total = joined > 1 ? x[p].bias + x[p + joined - 1].bias : x[p].bias;
            UNROLL for (i32 f = 0; f < FEATURES; f++) {
                i32 sum = offset;
                UNROLL for (i32 i = p; i < p + joined; i++) sum = add_products(w[f][i], x[i], sum);
                sums[r][f] += w[f][p].scale * sum * x[p].scale;
                if (has_bias(type)) sums[r][f] += w[f][p].bias * total;
            }
        }
    }
}
#else
// Aligned rows are whole shares long, so no load is in doubt.
DEVICE void load_share(Row row, i32 type, u32 share, i64 depth, float values[SHARE]) {
    const i64 first = (i64)share * SHARE;
    row.type = type, row.wide |= ALIGNED;
    load8(row, first, ALIGNED ? first + SHARE : depth, values);
}

DEVICE void add_share(i32 type, const Operands *given, u32 share, float sums[HEIGHT][FEATURES]) {
    float w[FEATURES][SHARE], x[SHARE];
    UNROLL for (i32 f = 0; f < FEATURES; f++) {
        load_share(given->features[f], type, share, given->depth, w[f]);
    }
    UNROLL for (i32 r = 0; r < HEIGHT; r++) {
        if (r > 0 && r >= given->count) continue;
        load_share(activation_row(given, r), OD_f32, share, given->depth, x);
        UNROLL for (i32 f = 0; f < FEATURES; f++) {
            UNROLL for (i32 i = 0; i < SHARE; i++) sums[r][f] += w[f][i] * x[i];
        }
    }
}
#endif

DEVICE void add_shares(i32 type, const Operands *given, u32 team, float sums[HEIGHT][FEATURES]) {
    const u32 shares = CEIL_DIV((u64)given->depth, SHARE);
    ROLLED for (u32 share = thread_index() & (team - 1); share < shares; share += team) {
        add_share(type, given, share, sums);
    }
}

DEVICE float sum_of_quads(LOCAL const float4 *quads, i32 count) {
    float4 sum = quads[0];
    for (i32 i = 1; i < count; i++) {
        const float4 next = quads[i];
        sum.x += next.x, sum.y += next.y, sum.z += next.z, sum.w += next.w;
    }
    return (sum.x + sum.y) + (sum.z + sum.w);
}

// A member's tiles follow those of the one before it. One that is absent has no features.
#define MEMBER(m) VIEW(m##_weights), VIEW(m##_bias), VIEW(m##_out), i64 m##_features, i32 m##_biased

// `jobs` counts them along the three outer axes of the outputs, and in all. Each has `height` of
// the `rows` on the third. A team has `1 << team_bits` threads, at least four, so that a block has
// a tile of `1 << tile_bits` features.
//
// With `experts`, `ids` names each row's matrix, and the weights are the segment of their tables
// that runs from `first_expert` to `stop_expert`.
KERNEL void matvec(GRID, MEMBER(m0), MEMBER(m1), MEMBER(m2), VIEW(a), VIEW(ids), Shape jobs,
                   i64 rows, i64 depth, i32 height, i32 team_bits, i32 tile_bits, i32 experts,
                   i64 first_expert, i64 stop_expert, i64 all_experts) {
    // The padding spreads the reads of neighbouring features over the banks.
    SHARED float4 partial[HEIGHT * FEATURES][THREADS / 4 + 1];
    OPEN(a);
    OPEN(ids);
    const i32 thread = thread_index(), team = 1 << team_bits;
    const i32 tile_width = 1 << tile_bits;

    i64 tile = BLOCK;
    Place place = place_of(jobs, peel(&tile, jobs.n3));
    place.i2 *= height;
    const i64 stop0 = (m0_features + tile_width - 1) >> tile_bits;
    const i64 stop1 = stop0 + ((m1_features + tile_width - 1) >> tile_bits);
    const i32 member = (tile >= stop0) + (tile >= stop1);
    const i64 start = (tile - ONE_OF(member, 0, stop0, stop1)) << tile_bits;
    const i64 features = ONE_OF(member, m0_features, m1_features, m2_features);
    const View weights = VIEW_OF(member, m0_weights, m1_weights, m2_weights);

    Operands given;
    given.activations = row_of(a, place), given.pitch = a.s2, given.depth = depth;
    given.count = MIN(height, rows - place.i2);
    i64 matrix = place.i1;
    if (experts) {
        const i64 id = ENTRY(i32, ids, place.i1, place.i2);
        // The first segment's launch gives the zeros of an id that is out of range.
        const bool present = first_expert <= id && id < stop_expert;
        if (!present) given.depth = 0;
        if (!present && (first_expert > 0 || (0 <= id && id < all_experts))) given.count = 0;
        matrix = present ? id - first_expert : 0;
    }
    UNROLL for (i32 f = 0; f < FEATURES; f++) {
        // A feature past the last reads the last, and is not stored.
        const i64 feature = start + (thread >> team_bits) * FEATURES + f;
        const Place own = {place.i0, matrix, MIN(feature, features - 1)};
        given.features[f] = row_of(weights, own);
    }

    float sums[HEIGHT][FEATURES] = {{0}};
#if defined(OTHER_TYPE)
    if (weights.type == OTHER_TYPE)
        add_shares(OTHER_TYPE, &given, team, sums);
    else
        add_shares(TYPE, &given, team, sums);
#elif defined(TYPE)
    add_shares(TYPE, &given, team, sums);
#elif defined(ROW_TYPE)
    add_shares(ROW_TYPE, &given, team, sums);
#else
    add_shares(weights.type, &given, team, sums);
#endif

    UNROLL for (i32 at = 0; at < HEIGHT * FEATURES; at++) {
        ((LOCAL float *)partial[at])[thread] = sums[at / FEATURES][at % FEATURES];
    }
    sync_block();

    const Row bias = row_at(VIEW_OF(member, m0_bias, m1_bias, m2_bias), 0, 0);
    const View out = VIEW_OF(member, m0_out, m1_out, m2_out);
    for (u32 at = thread; at < given.count << tile_bits; at += THREADS) {
        const u32 r = at >> tile_bits, column = at & (tile_width - 1), quads = team / 4;
        const i64 feature = start + column;
        if (feature >= features) continue;
        float sum = sum_of_quads(
            partial[r * FEATURES + column % FEATURES] + column / FEATURES * quads, quads);
        if (ONE_OF(member, m0_biased, m1_biased, m2_biased)) sum += ELEMENT(float, bias, feature);
        AT(float, row_of(out, place).data + r * out.s2 + feature * out.s3) = sum;
    }
}
