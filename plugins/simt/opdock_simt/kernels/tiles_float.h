// A tile of float weights: in f16 on matrix units, or in f32. A thread stages chunks of 8 values.

#include "tiles.h"
#include "types.h"

#define CHUNK 8
#define SLICE_QUADS (SLICE_BYTES / 16)

// In f32 a row is padded by a quad. In f16 the same memory has rows of PITCH bytes.
typedef struct {
    float4 weights[FEATURES][SLICE_QUADS + 1], activations[ROWS][SLICE_QUADS + 1];
} Slice;

DEVICE void stage_f32(LOCAL float4 *quads, Row row, i64 first, i64 stop) {
    float values[CHUNK];
    load8(row, first, stop, values);
    quads[0] = as_quad(values), quads[1] = as_quad(values + 4);
}

// The operands may have any strides.
DEVICE void add_f32(LOCAL Slice *slice, Operands tile, WarpSums sums) {
    const i32 chunks = SLICE_QUADS / 2, chunk = thread_index() % chunks;
    ROLLED for (i64 start = tile.first; start < tile.stop; start += 4 * SLICE_QUADS) {
        const i64 first = start + CHUNK * chunk;
        ROLLED for (i32 at = thread_index() / chunks; at < FEATURES; at += THREADS / chunks) {
            stage_f32(slice->weights[at] + 2 * chunk, feature_row(tile, at), first, tile.stop);
        }
        ROLLED for (i32 at = thread_index() / chunks; at < ROWS; at += THREADS / chunks) {
            stage_f32(slice->activations[at] + 2 * chunk, source_row(tile, at), first, tile.stop);
        }
        sync_block();
        const i32 quads = fragment_row(0) < tile.rows ? SLICE_QUADS : 0;
        ROLLED for (i32 quad = 0; quad < quads; quad++) {
            EACH_FRAGMENT(m, n) EACH_SUM(r, c) {
                const float4 x = slice->activations[fragment_row(m) + sum_row(r)][quad];
                const float4 w = slice->weights[fragment_feature(n) + sum_column(c)][quad];
                const float sum = fma(x.y, w.y, fma(x.x, w.x, sums[m][n].at[r][c]));
                sums[m][n].at[r][c] = fma(x.w, w.w, fma(x.z, w.z, sum));
            }
        }
        sync_block();
    }
}

#if MATRIX_UNITS
// In f16 a chunk is 16 bytes, and the block stages this many rows at once.
#define STAGED_ROWS (THREADS / SLICE_QUADS)
#define OWN_FEATURES (FEATURES / STAGED_ROWS)
#define OWN_ROWS (ROWS / STAGED_ROWS)

// A thread's share of the next slice, which is on its way while the last is multiplied.
typedef struct {
    u32 weights[OWN_FEATURES][4], activations[OWN_ROWS][CHUNK];
} Fetched;

DEVICE i32 staged_row(i32 i) { return thread_index() / SLICE_QUADS + i * STAGED_ROWS; }
DEVICE i64 own_term(i64 start) { return start + thread_index() % SLICE_QUADS * CHUNK; }

// Chunks past the last repeat it.
DEVICE void fetch(Fetched *next, Operands tile, i64 start) {
    const i64 first = MIN(own_term(start), tile.stop - CHUNK);
    UNROLL for (i32 i = 0; i < OWN_FEATURES; i++) {
        load_bytes(feature_row(tile, staged_row(i)).data + 2 * first, 16, next->weights[i]);
    }
    UNROLL for (i32 i = 0; i < OWN_ROWS; i++) {
        const Address at = source_row(tile, staged_row(i)).data + 4 * first;
        load_bytes(at, 16, next->activations[i]);
        load_bytes(at + 16, 16, next->activations[i] + 4);
    }
}

DEVICE void stage_f16(LOCAL u8 *weights, LOCAL u8 *activations, const Fetched *next, bool exists) {
    const i32 offset = thread_index() % SLICE_QUADS * 16;
    u32 words[4];
    UNROLL for (i32 i = 0; i < OWN_FEATURES; i++) {
        UNROLL for (i32 j = 0; j < 4; j++) {
            const u32 pair = next->weights[i][j];
            words[j] = TYPE == OD_f16
                           ? pair
                           : pack_halves(widened(TYPE, pair & 0xffff), widened(TYPE, pair >> 16));
        }
        store_shared(weights + staged_row(i) * PITCH + offset, words);
    }
    UNROLL for (i32 i = 0; i < OWN_ROWS; i++) {
        UNROLL for (i32 j = 0; j < 4; j++) {
            const u32 *pair = next->activations[i] + 2 * j;
            words[j] = exists ? pack_halves(bits_float(pair[0]), bits_float(pair[1])) : 0;
        }
        store_shared(activations + staged_row(i) * PITCH + offset, words);
    }
}

DEVICE void add_slice(LOCAL const u8 *weights, LOCAL const u8 *activations, WarpSums sums) {
    UNROLL for (i32 offset = 0; offset < SLICE_BYTES; offset += FRAGMENT_BYTES) {
        Left x[ROW_FRAGMENTS];
        UNROLL for (i32 m = 0; m < ROW_FRAGMENTS; m++) {
            x[m] = load_left(activations + fragment_row(m) * PITCH + offset, PITCH);
        }
        UNROLL for (i32 n = 0; n < FEATURE_FRAGMENTS; n++) {
            const Right w = load_right(weights + fragment_feature(n) * PITCH + offset, PITCH);
            UNROLL for (i32 m = 0; m < ROW_FRAGMENTS; m++) {
                sums[m][n] = multiply_f16(x[m], w, sums[m][n]);
            }
        }
    }
}

// The operands' rows must be `wide`, and whole chunks. Each round starts the loads of a slice,
// multiplies the one before, and only then needs the loads.
DEVICE void add_f16(LOCAL Slice *slice, Operands tile, WarpSums sums) {
    if (tile.first >= tile.stop) return;
    LOCAL u8 *weights = (LOCAL u8 *)slice->weights, *activations = (LOCAL u8 *)slice->activations;
    ROLLED for (i64 start = tile.first;; start += SLICE_BYTES / 2) {
        Fetched next;
        fetch(&next, tile, start);
        if (start > tile.first) add_slice(weights, activations, sums);
        sync_block();
        if (start >= tile.stop) break;
        stage_f16(weights, activations, &next, own_term(start) < tile.stop);
        sync_block();
    }
}
#endif
