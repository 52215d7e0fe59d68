// A warp's matmuls of small fragments. A kernel that includes this gets the device's matrix units
// if its variant has MATRIX_UNITS, and otherwise plain arithmetic, which has no f16.
//
// A fragment is FRAGMENT rows of FRAGMENT_BYTES each: 32 signed bytes, or 16 f16 values. A multiply
// adds `left @ right.T` to FRAGMENT by FRAGMENT sums, which are spread over the lanes. All of a
// warp's lanes must reach each function below together, with the same addresses.
//
// A lane has the sums `at[r][c]` of LANE_ROWS rows and LANE_COLUMNS columns:
//     i32 sum_row(i32 r), sum_column(i32 c)
// Its columns come in runs of COLUMN_RUN neighbours, each of which starts at a multiple of that.
//
// Loads take the first row in shared memory, and the bytes from each row to the next. Both are
// multiples of ROW_PADDING. No banks conflict if the pitch is an odd multiple.
//     Left load_left(LOCAL const void *first, i32 pitch)
//     Right load_right(LOCAL const void *first, i32 pitch)
//     void store_shared(LOCAL void *at, const u32 words[4])   needs only that alignment
//
//     IntSums multiply_int8(Left, Right, IntSums)
//     IntSums multiply_int8_part(Left, Right, i32 part, IntSums)   the first or second 16 bytes
//
// Only with MATRIX_UNITS:
//     Sums multiply_f16(Left, Right, Sums)
//     Right load_right_transposed(LOCAL const void *first, i32 pitch)   for `left @ right`, of f16
//     Left left_from_sums(Sums)          rounds them to f16, for another multiply
//     u32 pack_halves(float low, float high)
//     float row_sum(float), row_max(float)   over the lanes that share a row, given to them all

#define FRAGMENT 16
#define FRAGMENT_BYTES 32
#define LANE_COLUMNS (FRAGMENT * FRAGMENT / WARP / LANE_ROWS)

// AMD's instructions give a lane one row. The plain layout is NVIDIA's, at either width of warp.
#if MATRIX_UNITS && !defined(__CUDA_ARCH__)
#define LANE_ROWS 1
#define ROW_LANE (thread_index() % FRAGMENT)
#define COLUMN_LANE (thread_index() % WARP / FRAGMENT)
#define FIRST_ROW_GAP FRAGMENT
#else
#define LANE_ROWS (64 / WARP)
#define ROW_LANE (thread_index() % WARP / 4)
#define COLUMN_LANE (thread_index() % 4)
#define FIRST_ROW_GAP 1
#endif
#define COLUMN_RUN (LANE_COLUMNS / 2)

typedef struct {
    float at[LANE_ROWS][LANE_COLUMNS];
} Sums;

typedef struct {
    i32 at[LANE_ROWS][LANE_COLUMNS];
} IntSums;

// Before a statement about `at[r][c]`.
#define EACH_SUM(r, c)                                                                             \
    UNROLL for (i32 r = 0; r < LANE_ROWS; r++) UNROLL for (i32 c = 0; c < LANE_COLUMNS; c++)

DEVICE i32 column_of_lane(i32 column_lane, i32 c) {
    return c / COLUMN_RUN * (FRAGMENT / 2) + column_lane * COLUMN_RUN + c % COLUMN_RUN;
}
DEVICE i32 sum_row(i32 r) { return ROW_LANE + r * (FRAGMENT / 2); }
DEVICE i32 sum_column(i32 c) { return column_of_lane(COLUMN_LANE, c); }

#if !MATRIX_UNITS
#include "matrix_plain.h"
#elif defined(__CUDA_ARCH__)
#include "matrix_nvidia.h"
#else
#include "matrix_amd.h"
#endif

DEVICE void store_shared(LOCAL void *at, const u32 words[4]) {
#if ROW_PADDING == 16
    uint4 all;
    all.x = words[0], all.y = words[1], all.z = words[2], all.w = words[3];
    *(LOCAL uint4 *)at = all;
#else
    UNROLL for (i32 i = 0; i < 2; i++) {
        ((LOCAL u64 *)at)[i] = words[2 * i] | (u64)words[2 * i + 1] << 32;
    }
#endif
}

// KERNEL, for one that reads the sums after each multiply. If two waves must fit a SIMD, CDNA's
// compiler leaves the sums in ordinary registers, and not in ones that take a copy to read.
#if MATRIX_UNITS && WARP == 64
#define MATRIX_KERNEL extern "C" __global__ __launch_bounds__(THREADS, 2)
#else
#define MATRIX_KERNEL KERNEL
#endif

// Keeps later multiplies after this point. AMD's compiler would start them all at once, and spill.
DEVICE void end_multiplies(void) {
#if MATRIX_UNITS && !defined(__CUDA_ARCH__)
    __builtin_amdgcn_sched_barrier(0);
#endif
}

#if MATRIX_UNITS
// CDNA 2 takes subnormal f16 operands for zeros. Values up to 1 escape that if they are multiplied
// by this before they are rounded.
#ifdef __gfx90a__
#define SUBNORMAL_GAIN 32768.0f
#else
#define SUBNORMAL_GAIN 1.0f
#endif

#define EACH_ROW_GAP(gap)                                                                          \
    UNROLL for (i32 gap = FIRST_ROW_GAP; gap < FIRST_ROW_GAP * FRAGMENT / LANE_COLUMNS; gap *= 2)

DEVICE float row_sum(float x) {
    EACH_ROW_GAP(gap) x += SHUFFLE_XOR(x, gap);
    return x;
}
DEVICE float row_max(float x) {
    EACH_ROW_GAP(gap) x = fmax(x, SHUFFLE_XOR(x, gap));
    return x;
}
#endif
