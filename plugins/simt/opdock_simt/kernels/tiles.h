// How a block of `matmul.c` shares out its tile of ROWS rows by FEATURES features.
//
// It walks the depth in slices, of which it stages SLICE_BYTES of every row and feature in shared
// memory. Each warp keeps the sums of ROW_FRAGMENTS by FEATURE_FRAGMENTS fragments.

#include "matrix.h"
#include "views.h"

#define ROW_WARPS (ROWS == FEATURES ? 2 : 1)
#define FEATURE_WARPS (WARPS / ROW_WARPS)
#define ROW_FRAGMENTS (ROWS / ROW_WARPS / FRAGMENT)
#define FEATURE_FRAGMENTS (FEATURES / FEATURE_WARPS / FRAGMENT)
#define PITCH (SLICE_BYTES + ROW_PADDING)

// Before a statement about `sums[m][n]`.
#define EACH_FRAGMENT(m, n)                                                                        \
    UNROLL for (i32 n = 0; n < FEATURE_FRAGMENTS; n++)                                             \
        UNROLL for (i32 m = 0; m < ROW_FRAGMENTS; m++)

typedef Sums WarpSums[ROW_FRAGMENTS][FEATURE_FRAGMENTS];

typedef struct {
    Row weights, activations; // The tile's first feature, and the operand's first row.
    i64 feature_stride;
    LOCAL const i64 *sources; // Each row's offset.
    i32 rows, features;       // Those that exist. The others repeat the last, and are not stored.
    i64 depth, first, stop;   // The block sums the terms from `first` to `stop`.
} Operands;

// Where in the tile one of this warp's fragments starts.
DEVICE i32 fragment_row(i32 m) {
    return (thread_index() / WARP / FEATURE_WARPS * ROW_FRAGMENTS + m) * FRAGMENT;
}
DEVICE i32 fragment_feature(i32 n) {
    return (thread_index() / WARP % FEATURE_WARPS * FEATURE_FRAGMENTS + n) * FRAGMENT;
}

DEVICE Row feature_row(Operands tile, i32 feature) {
    tile.weights.data += MIN(feature, tile.features - 1) * tile.feature_stride;
    return tile.weights;
}

DEVICE Row source_row(Operands tile, i32 row) {
    tile.activations.data += tile.sources[MIN(row, tile.rows - 1)];
    return tile.activations;
}

DEVICE void clear_sums(WarpSums sums) {
    EACH_FRAGMENT(m, n) EACH_SUM(r, c) sums[m][n].at[r][c] = 0;
}
