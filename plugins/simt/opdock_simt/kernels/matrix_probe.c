// Applies each function of `matrix.h`, so that a host can check the matrix units. Every warp takes
// the same four fragments, two of bytes and two of f16, and leaves RESULTS matrices. No plan
// launches it.

#include "matrix.h"

#define PITCH (FRAGMENT_BYTES + ROW_PADDING)
#define RESULTS 8

KERNEL void matrix_probe(GLOBAL const u32 *given, GLOBAL float *out) {
    SHARED u8 fragments[4][FRAGMENT][PITCH];
    for (i32 at = thread_index(); at < 4 * FRAGMENT * 2; at += THREADS) {
        store_shared(&fragments[at / 2 / FRAGMENT][at / 2 % FRAGMENT][at % 2 * 16], given + 4 * at);
    }
    sync_block();

    IntSums ones;
    Sums halves;
    EACH_SUM(r, c) ones.at[r][c] = 1, halves.at[r][c] = 0.5f;
    const Left a = load_left(fragments[0], PITCH), x = load_left(fragments[2], PITCH);
    const Right b = load_right(fragments[1], PITCH), y = load_right(fragments[3], PITCH);
    const IntSums whole = multiply_int8(a, b, ones);
    const IntSums first = multiply_int8_part(a, b, 0, ones);
    const IntSums second = multiply_int8_part(a, b, 1, ones);
    const Sums scores = multiply_f16(x, y, halves);
    const Right transposed = load_right_transposed(fragments[3], PITCH);
    const Sums straight = multiply_f16(x, transposed, halves);
    const Sums chained = multiply_f16(left_from_sums(scores), transposed, halves);

    out += thread_index() / WARP * FRAGMENT * FRAGMENT * RESULTS;
    UNROLL for (i32 r = 0; r < LANE_ROWS; r++) {
        float sum = 0.0f, top = scores.at[r][0];
        UNROLL for (i32 c = 0; c < LANE_COLUMNS; c++) {
            sum += scores.at[r][c], top = fmax(top, scores.at[r][c]);
        }
        sum = row_sum(sum), top = row_max(top);
        UNROLL for (i32 c = 0; c < LANE_COLUMNS; c++) {
            GLOBAL float *results = out + (sum_row(r) * FRAGMENT + sum_column(c)) * RESULTS;
            results[0] = whole.at[r][c], results[1] = first.at[r][c], results[2] = second.at[r][c];
            results[3] = scores.at[r][c], results[4] = straight.at[r][c];
            results[5] = chained.at[r][c], results[6] = sum, results[7] = top;
        }
    }
}
