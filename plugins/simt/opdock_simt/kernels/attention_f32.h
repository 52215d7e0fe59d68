// Attention in f32 with an online softmax, for any shape and type.
//
// A block takes TILE_ROWS of its task's rows, and a slab of WIDTH columns of the values. It walks
// their positions in tiles: scores, then weights, then the weighted values.

#include "attention.h"
#include "types.h"

#define TILE_ROWS 32
#define TILE_CELLS MOST_CELLS
// In both matmuls a thread has a strip of four rows, and every ACROSS-th cell or run of columns.
#define ACROSS (THREADS / (TILE_ROWS / 4))
#define OWN_CELLS (TILE_CELLS / ACROSS)
#define OWN_COLUMNS (WIDTH / ACROSS)
#define NEIGHBOURS MIN(4, OWN_COLUMNS)
// In the softmax a thread has one row, and every PARTS-th cell.
#define PARTS (THREADS / TILE_ROWS)

// A slice of keys or of values has a piece for each thread. Padding spreads it over the banks.
#define KEY_DEPTH (THREADS * PIECE / TILE_CELLS)
#define KEY_PITCH (TILE_CELLS + 2)
#define VALUE_CELLS (THREADS * PIECE / WIDTH)
#define PADDED(element) ((element) + (element) / 32 * 4)

typedef struct {
    float4 slice[PADDED(THREADS * PIECE) / 4];
    float4 queries[KEY_DEPTH / 4][TILE_ROWS + 1];
    float4 weights[TILE_CELLS][TILE_ROWS / 4 + 1]; // First the scores.
    float parts[PARTS][TILE_ROWS], factors[TILE_ROWS], earlier_factors[TILE_ROWS];
} Tile;

#define WEIGHT(tile, cell, row) ((LOCAL float *)(tile)->weights[cell])[row]

DEVICE i32 own_column(i32 at) {
    return (at / NEIGHBOURS * ACROSS + thread_index() % ACROSS) * NEIGHBOURS + at % NEIGHBOURS;
}

// Puts a piece of a cell, or zeros if it is NOWHERE, in four quads that are `pitch` apart.
DEVICE void stage_cell(LOCAL float4 *quads, i32 pitch, Row row, i32 first, i32 width) {
    float values[PIECE] = {0};
    if (row.data != NOWHERE && first < width) {
        if (OD_IS_PLAIN(row.type))
            load_plain(row, first, width, values);
        else if (row.type == OD_q8_0)
            dequantize(unpack(OD_q8_0, row.data, first / PIECE), values);
        else
            dequantize(unpack(OD_q4_0, row.data, first / PIECE), values);
    }
    UNROLL for (i32 i = 0; i < 4; i++) quads[i * pitch] = as_quad(values + 4 * i);
}

// Leaves each row's dot product with each key in `weights`. `key` and `query` give the layouts.
DEVICE void score(LOCAL Tile *tile, LOCAL const Cells *cells, LOCAL const Address *q, Row key,
                  Row query, i32 depth, bool active) {
    const i32 thread = thread_index(), strip = thread / ACROSS, across = thread % ACROSS;
    float sums[OWN_CELLS][4] = {{0}};
    for (i32 start = 0; start < depth; start += KEY_DEPTH) {
        const i32 cell = thread / (KEY_DEPTH / PIECE), part = thread % (KEY_DEPTH / PIECE);
        stage_cell(tile->slice + 4 * part * KEY_PITCH + cell, KEY_PITCH,
                   moved(key, cells->keys[cell]), start + part * PIECE, depth);
        for (i32 row = thread / (KEY_DEPTH / 4); row < TILE_ROWS;
             row += THREADS / (KEY_DEPTH / 4)) {
            const i32 at = thread % (KEY_DEPTH / 4);
            float values[4];
            load4(moved(query, q[row]), start + 4 * at, q[row] != NOWHERE ? depth : 0, values);
            tile->queries[at][row] = as_quad(values);
        }
        sync_block();
        for (i32 at = 0; active && at < KEY_DEPTH / 4; at++) {
            UNROLL for (i32 c = 0; c < OWN_CELLS; c++) {
                const float4 k = tile->slice[at * KEY_PITCH + across + c * ACROSS];
                UNROLL for (i32 r = 0; r < 4; r++) {
                    sums[c][r] = add_dot(sums[c][r], k, tile->queries[at][4 * strip + r]);
                }
            }
        }
        sync_block();
    }
    UNROLL for (i32 c = 0; c < OWN_CELLS; c++) {
        tile->weights[across + c * ACROSS][strip] = as_quad(sums[c]);
    }
    sync_block();
}

// Turns scores into weights, where this thread's row sees the cells from `from` to `to`. It updates
// the row's `top` and this thread's part of its `total`, and leaves in `factors` how they shrank.
DEVICE void weigh(LOCAL Tile *tile, LOCAL const Cells *cells, i64 from, i64 to, float scale,
                  float softcap, float *top, float *total) {
    const i32 row = thread_index() % TILE_ROWS, part = thread_index() / TILE_ROWS;
    float most = *top;
    for (i32 cell = part; cell < TILE_CELLS; cell += PARTS) {
        float x = NEGATIVE_INFINITY;
        if (cells->keys[cell] != NOWHERE && from <= cell && cell < to) {
            x = scale * WEIGHT(tile, cell, row);
            if (softcap != 0.0f) x = capped(x, softcap);
        }
        WEIGHT(tile, cell, row) = x;
        most = fmax(most, x);
    }
    tile->parts[part][row] = most;
    sync_block();

    for (i32 other = 0; other < PARTS; other++) most = fmax(most, tile->parts[other][row]);
    const float factor = most == *top ? 1.0f : exp(*top - most);
    *top = most, *total *= factor;
    for (i32 cell = part; cell < TILE_CELLS; cell += PARTS) {
        const float weight = exp(WEIGHT(tile, cell, row) - most);
        WEIGHT(tile, cell, row) = weight;
        *total += weight;
    }
    if (part == 0) tile->factors[row] = factor;
    sync_block();
}

// Adds the weighted values of the first `count` cells to `mixed`, whose columns start at `first`.
DEVICE void mix_values(LOCAL Tile *tile, LOCAL const Cells *cells, Row value, i32 first, i32 width,
                       i32 count, bool active, float mixed[4][OWN_COLUMNS]) {
    const i32 thread = thread_index(), strip = thread / ACROSS;
    UNROLL for (i32 r = 0; r < 4; r++) {
        UNROLL for (i32 c = 0; c < OWN_COLUMNS; c++) mixed[r][c] *= tile->factors[4 * strip + r];
    }
    for (i32 start = 0; start < count; start += VALUE_CELLS) {
        const i32 cell = start + thread / (WIDTH / PIECE);
        stage_cell(tile->slice + PADDED(thread * PIECE) / 4, 1, moved(value, cells->values[cell]),
                   first + thread % (WIDTH / PIECE) * PIECE, width);
        sync_block();
        for (i32 at = 0; active && at < VALUE_CELLS; at++) {
            LOCAL const float *v = (LOCAL const float *)tile->slice + at * PADDED(WIDTH);
            const float4 four = tile->weights[start + at][strip];
            const float weights[4] = {four.x, four.y, four.z, four.w};
            UNROLL for (i32 c = 0; c < OWN_COLUMNS; c++) {
                const float x = v[PADDED(own_column(c))];
                // A cell that another row sees may hold NaN, which a weight of 0 would let in.
                UNROLL for (i32 r = 0; r < 4; r++) {
                    if (weights[r] != 0.0f) mixed[r][c] += weights[r] * x;
                }
            }
        }
        sync_block();
    }
}

// Does the task's rows from `base`. Runs and splits are those of the whole task, in multiples of
// `split_tile`, since the blocks that have the other splits may be on matrix units. It ends with a
// barrier, as a kernel must if some of its blocks skip the others.
DEVICE void attend_in_f32(const Attention *call, LOCAL Directory *directory, LOCAL Tile *tile,
                          Task task, i32 base, u32 split_tile) {
    const Settings settings = call->settings;
    const i32 thread = thread_index(), end = MIN(task.rows, base + TILE_ROWS);
    const i32 strip = base + thread / ACROSS * 4, own = base + thread % TILE_ROWS;
    const i32 first_column = task.slab * WIDTH, width = call->splits.width;

    float top = LOWEST, total = 0.0f, mixed[4][OWN_COLUMNS] = {{0}};
    LOCAL const Cells *cells = directory->cells;
    for (i32 lead = 0; lead < end;) {
        Run run = run_from(directory, task, lead, split_tile);
        if (run.next <= base) run.span.stop = 0;
        const bool active = lead < strip + 4 && strip < run.next;
        const i64 start = directory->spans[own].start;
        const i64 stop = lead <= own && own < run.next ? directory->spans[own].stop : 0;
        for (u32 first = run.span.start; first < run.span.stop; first += TILE_CELLS) {
            locate(call, directory, 0, run.span, first, TILE_CELLS);
            sync_block();
            const bool any = count_held(cells, TILE_CELLS);
            score(tile, cells, directory->q + base, call->keys.layout, row_at(call->q, 0, 0),
                  any ? settings.depth : 0, active);
            weigh(tile, cells, start - first, stop - first, settings.scale, settings.softcap, &top,
                  &total);
            mix_values(tile, cells, call->values.layout, first_column, width,
                       any ? MIN(TILE_CELLS, run.span.stop - first) : 0, active, mixed);
        }
        lead = run.next;
    }

    tile->parts[thread / TILE_ROWS][thread % TILE_ROWS] = total;
    sync_block();
    if (base + thread < end) {
        total = 0.0f;
        for (i32 part = 0; part < PARTS; part++) total += tile->parts[part][thread];
        const Totals all = with_earlier(settings, directory->totals[own], top, total);
        store_totals(directory->totals[own], all);
        tile->factors[thread] = all.factor, tile->earlier_factors[thread] = all.earlier_factor;
    }
    sync_block();
    UNROLL for (i32 r = 0; r < 4; r++) {
        if (strip + r >= end) continue;
        const Row row = moved(task.sums, directory->sums[strip + r]);
        const float factor = tile->factors[strip + r - base],
                    earlier = tile->earlier_factors[strip + r - base];
        UNROLL for (i32 c = 0; c < OWN_COLUMNS; c++) {
            const i32 column = first_column + own_column(c);
            if (column < width) store_sum(row, column, factor * mixed[r][c], earlier);
        }
    }
    sync_block();
}
