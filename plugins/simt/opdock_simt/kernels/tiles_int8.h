// A tile of packed block weights by int8 activations. The quants meet in integers, a block of
// activations at a time, and each such sum is then scaled and added in f32.

#include "activations.h"
#include "tiles.h"

#define SLICE_BLOCKS (SLICE_BYTES / ACTIVATION_BLOCK)
// Whether a slice lies within one block of weights, so that a row ends with a whole one.
#define WHOLE_SLICES (TYPE_BLOCK % SLICE_BYTES == 0)
// A thread stages these neighbouring pieces of a feature, which often share their loads and scales,
// and one block of a row.
#define FEATURE_THREADS (THREADS / FEATURES)
#define OWN_PIECES (SLICE_BYTES / PIECE / FEATURE_THREADS)
#if ROWS * SLICE_BLOCKS > THREADS
#error "the rows of a slice have more blocks than there are threads"
#endif

// An integer sum that starts from these bits is, as a float, SHIFT more than its value. That saves
// converting it, which some GPUs do at an eighth of the rate at which they multiply.
#define SHIFT_BITS 0x4b400000
#define SHIFT 12582912.0f

// Of activations, `bias` is the sum of the values.
typedef struct __attribute__((aligned(8))) {
    float scale, bias;
} Factors;

typedef struct __attribute__((aligned(16))) {
    u8 weights[FEATURES][PITCH], activations[ROWS][PITCH];
    // The padding spreads the stores over the banks.
    Factors of_weights[SLICE_BYTES / PIECE][FEATURES + 2];
    Factors of_activations[SLICE_BYTES / PIECE][ROWS + 2];
} Slice;

// A thread's share of the next slice, which is on its way while the last is multiplied.
typedef struct {
    Piece weights[OWN_PIECES], activations[2];
} Fetched;

// The row that the `at`-th group of threads stages. Eight threads store at once, and short slices
// would share banks if those had neighbouring rows.
DEVICE i32 staged_row(i32 at) {
    return SLICE_BYTES == 64 ? (at & ~7) | (at & 1) << 2 | (at >> 1 & 3) : at;
}
DEVICE i32 own_feature(void) { return staged_row(thread_index() / FEATURE_THREADS); }
DEVICE i32 own_row(void) { return staged_row(thread_index() / SLICE_BLOCKS); }

// Fetches the slice that starts at block `start`. Blocks past the `last` repeat it.
DEVICE void fetch(Fetched *next, Address feature, Address row, i64 depth, u32 start, u32 last) {
    UNROLL for (i32 i = 0; i < 2; i++) {
        const u32 block = MIN(start + thread_index() % SLICE_BLOCKS, last);
        next->activations[i] = load_activations(row, depth, 2 * (u64)block + i);
    }
    const u32 own = start + thread_index() % FEATURE_THREADS * (OWN_PIECES / 2);
    UNROLL for (i32 i = 0; i < OWN_PIECES; i++) {
        const u64 block = WHOLE_SLICES ? own : MIN(own + i / 2, last);
        const u32 skip = WHOLE_SLICES ? i : i % 2;
        const Piece w = unpack_uncentred(TYPE, feature, depth, true, 2 * block, skip);
        next->weights[i] = zero_point(TYPE) ? centred(w, zero_point(TYPE)) : w;
    }
}

DEVICE void stage(LOCAL Slice *slice, const Fetched *next, u32 start, u32 last) {
    UNROLL for (i32 i = 0; i < OWN_PIECES; i++) {
        const i32 piece = thread_index() % FEATURE_THREADS * OWN_PIECES + i;
        const Piece w = next->weights[i];
        store_shared(&slice->weights[own_feature()][PIECE * piece], w.quants);
        // With its two lowest bits clear, as they are in any f16 times a byte, SHIFT * scale is
        // exact.
        const Factors factors = {bits_float(float_bits(w.scale) & ~3u), w.bias};
        if (i % pieces_per_scale(TYPE) == 0) slice->of_weights[piece][own_feature()] = factors;
    }
    if (ROWS * SLICE_BLOCKS < THREADS && own_row() >= ROWS) return;
    const i32 block = thread_index() % SLICE_BLOCKS;
    const bool exists = WHOLE_SLICES || start + block <= last;
    UNROLL for (i32 i = 0; i < 2; i++) {
        const Piece x = next->activations[i];
        store_shared(&slice->activations[own_row()][PIECE * (2 * block + i)], x.quants);
        if (i % pieces_per_scale(TYPE)) continue;
        const float sum = pieces_per_scale(TYPE) == 2 ? x.bias + next->activations[1].bias : x.bias;
        const Factors factors = {exists ? x.scale : 0.0f, exists ? sum : 0.0f};
        slice->of_activations[2 * block + i][own_row()] = factors;
    }
}

// Adds the terms from `piece` that share a scale. If they are 16, half of each fragment is unused.
DEVICE void add_terms(LOCAL const Slice *slice, i32 piece, WarpSums sums) {
    Left x[ROW_FRAGMENTS];
    Factors of_x[ROW_FRAGMENTS][LANE_ROWS], of_w[LANE_COLUMNS];
    UNROLL for (i32 m = 0; m < ROW_FRAGMENTS; m++) {
        x[m] = load_left(&slice->activations[fragment_row(m)][PIECE * piece], PITCH);
        UNROLL for (i32 r = 0; r < LANE_ROWS; r++) {
            of_x[m][r] = slice->of_activations[piece][fragment_row(m) + sum_row(r)];
        }
    }
    UNROLL for (i32 n = 0; n < FEATURE_FRAGMENTS; n++) {
        const Right w = load_right(&slice->weights[fragment_feature(n)][PIECE * piece], PITCH);
        UNROLL for (i32 c = 0; c < LANE_COLUMNS; c++) {
            of_w[c] = slice->of_weights[piece][fragment_feature(n) + sum_column(c)];
        }
        UNROLL for (i32 m = 0; m < ROW_FRAGMENTS; m++) {
            IntSums dots;
            EACH_SUM(r, c) dots.at[r][c] = SHIFT_BITS;
            dots = pieces_per_scale(TYPE) == 2 ? multiply_int8(x[m], w, dots)
                                               : multiply_int8_part(x[m], w, 0, dots);
            EACH_SUM(r, c) {
                const float scale = of_w[c].scale, bias = of_w[c].bias;
                const float dot = fma(bits_float(dots.at[r][c]), scale, -SHIFT * scale);
                const float sum = fma(dot, of_x[m][r].scale, sums[m][n].at[r][c]);
                sums[m][n].at[r][c] = has_bias(TYPE) ? fma(bias, of_x[m][r].bias, sum) : sum;
            }
        }
        end_multiplies();
    }
}

DEVICE void add_slice(LOCAL const Slice *slice, Operands tile, WarpSums sums) {
    if (fragment_row(0) >= tile.rows) return;
    ROLLED for (i32 piece = 0; piece < SLICE_BYTES / PIECE; piece += pieces_per_scale(TYPE)) {
        add_terms(slice, piece, sums);
    }
}

// Each round starts the loads of a slice, multiplies the one before, and only then needs the loads.
DEVICE void add_int8(LOCAL Slice *slice, Operands tile, WarpSums sums) {
    if (tile.first >= tile.stop) return;
    const u32 first = tile.first / ACTIVATION_BLOCK, last = tile.stop / ACTIVATION_BLOCK - 1;
    const Address feature = feature_row(tile, own_feature()).data;
    const Address row = source_row(tile, own_row()).data;
    ROLLED for (u32 start = first;; start += SLICE_BLOCKS) {
        Fetched next;
        fetch(&next, feature, row, tile.depth, MIN(start, last) / SLICE_BLOCKS * SLICE_BLOCKS,
              last);
        if (start > first) add_slice(slice, tile, sums);
        sync_block();
        if (start > last) break;
        stage(slice, &next, start, last);
        sync_block();
    }
}
