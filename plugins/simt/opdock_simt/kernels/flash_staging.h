// How `attention_flash` brings rows into shared memory: as f16, padded with zeros to SIZE columns.
//
// A thread always has the same octet of a row. In each pass it has that of two neighbouring rows.

#include "matrix.h"
#include "octets.h"

#define PITCH (2 * SIZE + ROW_PADDING)
#define ROW_OCTETS (SIZE / OCTET)
#define PASS_PAIRS (THREADS / ROW_OCTETS)
#define PASSES CEIL_DIV(CELLS / 2, PASS_PAIRS)
// The passes that a thread fetches together from rows that it must convert.
#define TOGETHER (SIZE <= 128 ? 2 : 1)

// AMD has no load that transposes, so the values are staged with a row for each of their columns.
#ifdef __CUDA_ARCH__
#define TRANSPOSES_VALUES false
#else
#define TRANSPOSES_VALUES true
#endif
#define COLUMN_PITCH (2 * CELLS + ROW_PADDING)
#define BUFFER_BYTES MAX(CELLS *PITCH, TRANSPOSES_VALUES ? SIZE * COLUMN_PITCH : 0)

// RDNA 3 holds each operand twice, which with the widest heads leaves no registers to load ahead.
#ifdef __GFX11__
#define PREFETCHES (SIZE <= 128)
#else
#define PREFETCHES true
#endif

#define EACH(i, count) UNROLL for (i32 i = 0; i < (count); i++)

typedef struct {
    Octet of[2];
} Pair;

DEVICE u32 own_octet(void) { return (u32)thread_index() % ROW_OCTETS; }
DEVICE u32 pair_row(i32 pass) { return 2 * (pass * PASS_PAIRS + (u32)thread_index() / ROW_OCTETS); }

DEVICE bool has_pair(i32 pass, i32 count) {
    if (THREADS % ROW_OCTETS == 0) return true;
    return pair_row(0) < 2 * PASS_PAIRS && pair_row(pass) < count;
}

DEVICE Pair fetch_pair(Row layout, const Address *rows, i32 pass, i32 count, i32 width) {
    Pair pair;
    EACH(i, 2) {
        const Address row = has_pair(pass, count) ? rows[pair_row(pass) + i] : NOWHERE;
        pair.of[i] = fetch(moved(layout, row), own_octet() * OCTET, width);
    }
    return pair;
}

// Transposing takes the octets' first columns, then their second, and so on, so that neighbouring
// threads store to different banks.
DEVICE void store_pair(u8 *halves, bool transposed, i32 pass, i32 count, Pair pair) {
    if (!has_pair(pass, count)) return;
    if (transposed) {
        u8 *first = halves + own_octet() * COLUMN_PITCH + 2 * pair_row(pass);
        EACH(i, OCTET) {
            const u32 places = i % 2 ? 0x07060302 : 0x05040100;
            AT(u32, first + i * ROW_OCTETS * COLUMN_PITCH) =
                pick_bytes(pair.of[0].words[i / 2], pair.of[1].words[i / 2], places);
        }
    } else {
        u8 *first = halves + pair_row(pass) * PITCH + 2 * OCTET * own_octet();
        EACH(i, 2) store_shared(first + i * PITCH, pair.of[i].words);
    }
}

// The fragment of the staged values for these fragments of cells and of columns.
DEVICE Right load_values(const u8 *buffer, i32 cells, i32 columns) {
    if (TRANSPOSES_VALUES)
        return load_right(buffer + columns * FRAGMENT * COLUMN_PITCH + cells * FRAGMENT_BYTES,
                          COLUMN_PITCH);
    return load_right_transposed(buffer + cells * FRAGMENT * PITCH + columns * FRAGMENT_BYTES,
                                 PITCH);
}

// The column of the values that is at this place among those fragments' columns.
DEVICE i32 value_column(u32 at) {
    return TRANSPOSES_VALUES ? at % ROW_OCTETS * OCTET + at / ROW_OCTETS : at;
}

DEVICE void stage_converted(u8 *halves, bool transposed, Row layout, const Address *rows, i32 count,
                            i32 width) {
    ROLLED for (i32 pass = 0; 2 * PASS_PAIRS * pass < count; pass += TOGETHER) {
        Pair pairs[TOGETHER];
        EACH(p, TOGETHER) pairs[p] = fetch_pair(layout, rows, pass + p, count, width);
        EACH(p, TOGETHER) {
            EACH(i, 2) {
                float values[OCTET];
                expand(layout.type, pairs[p].of[i], own_octet() * OCTET, values);
                EACH(w, 4) pairs[p].of[i].words[w] = pack_halves(values[2 * w], values[2 * w + 1]);
            }
            store_pair(halves, transposed, pass + p, count, pairs[p]);
        }
    }
}

DEVICE void fetch_halves(Row layout, const Address *cells, i32 width, Pair pairs[PASSES]) {
    const i32 wanted = layout.type == OD_f16 ? width : 0;
    layout.type = OD_f16;
    EACH(pass, PASSES) pairs[pass] = fetch_pair(layout, cells, pass, CELLS, wanted);
}

// Starts to load a tile of an f16 cache, for `stage`.
DEVICE void prefetch(Row layout, const Address *cells, i32 width, Pair pairs[PASSES]) {
    if (PREFETCHES) fetch_halves(layout, cells, width, pairs);
}

DEVICE void stage(u8 *buffer, bool transposed, Row layout, const Address *cells, i32 width,
                  Pair pairs[PASSES]) {
    if (layout.type == OD_f16) {
        if (!PREFETCHES) fetch_halves(layout, cells, width, pairs);
        EACH(pass, PASSES) store_pair(buffer, transposed, pass, CELLS, pairs[pass]);
    } else {
        stage_converted(buffer, transposed, layout, cells, CELLS, width);
    }
}
