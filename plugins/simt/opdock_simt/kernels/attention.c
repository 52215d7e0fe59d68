// Paged attention with an online softmax. A row is one head of one query.
//
// A block takes ROWS rows of one KV head, WIDTH columns of the values, and one split of the
// positions. It walks those in tiles of CELLS: scores, then weights, then the weighted values.
// Unless it is to `finish`, it leaves its sums in `out` and each row's top score and total weight
// in `totals`, for the next window to `resume` or for `join_splits`.

#include "tables.h"
#include "types.h"

#define CELLS 64
// In both matmuls a thread has a strip of four rows, and every ACROSS-th cell or run of columns.
#define ACROSS (THREADS / (ROWS / 4))
#define OWN_CELLS (CELLS / ACROSS)
#define OWN_COLUMNS (WIDTH / ACROSS)
#define RUN MIN(4, OWN_COLUMNS)
// In the softmax a thread has one row, and every PARTS-th cell.
#define PARTS (THREADS / ROWS)

// A slice of keys or of values has a piece for each thread. Padding spreads it over the banks.
#define KEY_DEPTH (THREADS * PIECE / CELLS)
#define KEY_PITCH (CELLS + 2)
#define VALUE_CELLS (THREADS * PIECE / WIDTH)
#define PADDED(element) ((element) + (element) / 32 * 4)

typedef struct {
    float4 slice[PADDED(THREADS * PIECE) / 4];
    float4 queries[KEY_DEPTH / 4][ROWS + 1];
    float4 weights[CELLS][ROWS / 4 + 1]; // First the scores.
    Address key_segments[SEGMENTS], value_segments[SEGMENTS];
    Address keys[CELLS], values[CELLS], q[ROWS];
    u64 held[CELLS / 8]; // A byte for each cell: whether it is in this window.
    i32 sequences[ROWS], starts[ROWS], stops[ROWS];
    float parts[PARTS][ROWS], factors[ROWS];
} Tile;

#define HELD(tile, cell) ((LOCAL u8 *)(tile)->held)[cell]
#define WEIGHT(tile, cell, row) ((LOCAL float *)(tile)->weights[cell])[row]

DEVICE i32 own_column(i32 at) {
    return (at / RUN * ACROSS + thread_index() % ACROSS) * RUN + at % RUN;
}

// Puts a piece of a cell, or zeros if it is not `held`, in four quads that are `pitch` apart.
DEVICE void stage_cell(LOCAL float4 *quads, i32 pitch, bool held, Row row, i32 first, i32 width) {
    float values[PIECE] = {0};
    if (held && first < width) {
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
DEVICE void score(LOCAL Tile *tile, Row key, Row query, i32 depth, bool active) {
    const i32 thread = thread_index(), strip = thread / ACROSS, across = thread % ACROSS;
    float sums[OWN_CELLS][4] = {{0}};
    for (i32 start = 0; start < depth; start += KEY_DEPTH) {
        const i32 cell = thread / (KEY_DEPTH / PIECE), part = thread % (KEY_DEPTH / PIECE);
        key.data = tile->keys[cell];
        stage_cell(tile->slice + 4 * part * KEY_PITCH + cell, KEY_PITCH, HELD(tile, cell), key,
                   start + part * PIECE, depth);
        for (i32 row = thread / (KEY_DEPTH / 4); row < ROWS; row += THREADS / (KEY_DEPTH / 4)) {
            const i32 at = thread % (KEY_DEPTH / 4);
            float values[4];
            query.data = tile->q[row];
            load4(query, start + 4 * at, depth, values);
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
DEVICE void weigh(LOCAL Tile *tile, i64 from, i64 to, float scale, float softcap, float *top,
                  float *total) {
    const i32 row = thread_index() % ROWS, part = thread_index() / ROWS;
    float most = *top;
    for (i32 cell = part; cell < CELLS; cell += PARTS) {
        float x = NEGATIVE_INFINITY;
        if (HELD(tile, cell) && from <= cell && cell < to) {
            x = scale * WEIGHT(tile, cell, row);
            if (softcap != 0.0f) x = softcap * tanh(x / softcap);
        }
        WEIGHT(tile, cell, row) = x;
        most = fmax(most, x);
    }
    tile->parts[part][row] = most;
    sync_block();

    for (i32 other = 0; other < PARTS; other++) most = fmax(most, tile->parts[other][row]);
    const float factor = most == *top ? 1.0f : exp(*top - most);
    *top = most, *total *= factor;
    for (i32 cell = part; cell < CELLS; cell += PARTS) {
        const float weight = exp(WEIGHT(tile, cell, row) - most);
        WEIGHT(tile, cell, row) = weight;
        *total += weight;
    }
    if (part == 0) tile->factors[row] = factor;
    sync_block();
}

// Adds the weighted values of the first `cells` to `mixed`, whose columns start at `first`.
DEVICE void mix_values(LOCAL Tile *tile, Row value, i32 first, i32 width, i32 cells, bool active,
                       float mixed[4][OWN_COLUMNS]) {
    const i32 thread = thread_index(), strip = thread / ACROSS;
    UNROLL for (i32 r = 0; r < 4; r++) {
        UNROLL for (i32 c = 0; c < OWN_COLUMNS; c++) mixed[r][c] *= tile->factors[4 * strip + r];
    }
    for (i32 start = 0; start < cells; start += VALUE_CELLS) {
        const i32 cell = start + thread / (WIDTH / PIECE);
        value.data = tile->values[cell];
        stage_cell(tile->slice + PADDED(thread * PIECE) / 4, 1, HELD(tile, cell), value,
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

// Where a block's row is in [splits, tokens, heads].
DEVICE Place row_place(i64 split, i64 kv_head, i64 group, i64 row) {
    Place place;
    place.i2 = kv_head * group + peel(&row, group);
    place.i0 = split, place.i1 = row;
    return place;
}

// `shape` is that of `out`: [splits, tokens, heads, width]. Each KV head has `group` rows for each
// token, and no block crosses a multiple of `bundle` of them. `pages` is [sequences, columns].
KERNEL void attention(GRID, TABLE(keys), TABLE(values), VIEW(q), VIEW(pages), VIEW(spans),
                      VIEW(out), VIEW(totals), Shape shape, i64 bundle, i32 depth, i32 group,
                      i32 sequences, i32 columns, i32 page_size, float scale, float softcap,
                      i32 resume, i32 finish) {
    SHARED Tile tile;
    SHARE_SEGMENTS(keys, tile.key_segments);
    SHARE_SEGMENTS(values, tile.value_segments);
    OPEN(q);
    OPEN(pages);
    OPEN(spans);
    OPEN(out);
    OPEN(totals);
    const i32 thread = thread_index(), strip = thread / ACROSS, own = thread % ROWS;
    i64 index = BLOCK;
    const i64 slab = peel(&index, CEIL_DIV(shape.n3, WIDTH)), split = peel(&index, shape.n0);
    const i64 kv_head = peel(&index, shape.n2 / group);
    const i64 within = ROWS * peel(&index, CEIL_DIV(bundle, ROWS)), base = index * bundle + within;
    const i32 rows = MIN(ROWS, bundle - within);

    const Place place = row_place(split, kv_head, group, base + MIN(own, rows - 1));
    const Row saved = row_of(totals, place);
    if (thread < ROWS) {
        const i32 sequence = ENTRY(i32, spans, place.i1, 0);
        const bool known = 0 <= sequence && sequence < sequences;
        tile.q[own] = row_at(q, place.i1, place.i2).data;
        tile.sequences[own] = sequence;
        tile.starts[own] = MAX(ENTRY(i32, spans, place.i1, 1), 0);
        tile.stops[own] = known ? MIN(ENTRY(i32, spans, place.i1, 2), columns * page_size) : 0;
    }

    float top = LOWEST, total = 0.0f, mixed[4][OWN_COLUMNS] = {{0}};
    if (resume) {
        top = ELEMENT(float, saved, 2 * slab);
        total = thread < ROWS ? ELEMENT(float, saved, 2 * slab + 1) : 0.0f;
        UNROLL for (i32 r = 0; r < 4; r++) {
            const Row row = row_of(out, row_place(split, kv_head, group, base + 4 * strip + r));
            UNROLL for (i32 c = 0; c < OWN_COLUMNS; c++) {
                const i64 column = slab * WIDTH + own_column(c);
                if (4 * strip + r < rows && column < shape.n3)
                    mixed[r][c] = ELEMENT(float, row, column);
            }
        }
    }
    sync_block();

    // Take in turn each run of rows that belong to one sequence.
    for (i32 lead = 0, next = 0; lead < rows; lead = next) {
        const i32 sequence = tile.sequences[lead];
        i64 start = columns * page_size, stop = 0;
        for (; next < rows && tile.sequences[next] == sequence; next++) {
            if (tile.starts[next] >= tile.stops[next]) continue;
            start = MIN(start, tile.starts[next]), stop = MAX(stop, tile.stops[next]);
        }
        const i64 share = CELLS * CEIL_DIV(MAX(stop - start, 0), CELLS * shape.n0);
        start += split * share, stop = MIN(stop, start + share);
        const bool active = lead < 4 * strip + 4 && 4 * strip < next;
        const i64 own_stop = lead <= own && own < next ? tile.stops[own] : 0;

        for (i64 first = start; first < stop; first += CELLS) {
            if (thread < CELLS) {
                i64 cell = -1;
                if (first + thread < stop) {
                    const i32 position = first + thread;
                    cell = (i64)ENTRY(i32, pages, sequence, position / page_size) * page_size +
                           position % page_size;
                }
                HELD(&tile, thread) = IN_WINDOW(keys, cell);
                cell = IN_WINDOW(keys, cell) ? cell : keys.first;
                tile.keys[thread] = SHARED_ROW(keys, tile.key_segments, cell) + kv_head * keys.s2;
                tile.values[thread] =
                    SHARED_ROW(values, tile.value_segments, cell) + kv_head * values.s2;
            }
            sync_block();
            u64 any = 0;
            UNROLL for (i32 i = 0; i < CELLS / 8; i++) any |= tile.held[i];

            score(&tile, ROW_IN(keys, keys_0), row_at(q, 0, 0), any ? depth : 0, active);
            weigh(&tile, tile.starts[own] - first, own_stop - first, scale, softcap, &top, &total);
            mix_values(&tile, ROW_IN(values, values_0), slab * WIDTH, shape.n3,
                       any ? MIN(CELLS, stop - first) : 0, active, mixed);
        }
    }

    tile.parts[thread / ROWS][own] = total;
    sync_block();
    if (thread < rows) {
        total = 0.0f;
        for (i32 part = 0; part < PARTS; part++) total += tile.parts[part][own];
        // The largest weight is 1, so only a row that sees nothing sums to less than a half.
        tile.factors[own] = finish ? 1.0f / fmax(total, 0.5f) : 1.0f;
        if (!finish) {
            ELEMENT(float, saved, 2 * slab) = top;
            ELEMENT(float, saved, 2 * slab + 1) = total;
        }
    }
    sync_block();
    UNROLL for (i32 r = 0; r < 4; r++) {
        if (4 * strip + r >= rows) continue;
        const Row row = row_of(out, row_place(split, kv_head, group, base + 4 * strip + r));
        UNROLL for (i32 c = 0; c < OWN_COLUMNS; c++) {
            const i64 column = slab * WIDTH + own_column(c);
            if (column < shape.n3)
                ELEMENT(float, row, column) = mixed[r][c] * tile.factors[4 * strip + r];
        }
    }
}
