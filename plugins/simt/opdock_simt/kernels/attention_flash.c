// Flash attention on matrix units: f16 operands, f32 sums, and an online softmax in registers.
//
// Each warp has its own rows. The keys and then the values of a tile pass through one buffer as
// f16, padded to SIZE columns. From an f16 cache, each loads while the other is multiplied.
//
// An operand past 65,504 becomes infinite, and a NaN in a masked cell gets past its zero weight.
// Either leaves a score or a sum that is not finite, and the block then does its task again in f32.

#define WIDTH (SIZE <= 64 ? 64 : SIZE <= 128 ? 128 : 256)

#include "attention_f32.h"
#include "matrix.h"
#include "octets.h"

// The widest heads' sums fill half of the registers, so their queries stay in shared memory.
#define KEEPS_QUERIES (SIZE <= 128)
#define CELLS (KEEPS_QUERIES ? MOST_CELLS : FRAGMENT)
#define PITCH (2 * SIZE + ROW_PADDING)
// The fragments along a warp's rows, along a head, and along a tile's cells.
#define STRIPS (ROWS / FRAGMENT / WARPS)
#define STEPS (SIZE / FRAGMENT)
#define SPREAD (CELLS / FRAGMENT)
#define ROW_OCTETS (SIZE / OCTET)
#define OWN_OCTETS (CELLS * ROW_OCTETS / THREADS)
// The octets that a thread fetches together from a cache that it must convert.
#define TOGETHER (KEEPS_QUERIES ? 4 : 2)

#define EACH(i, count) UNROLL for (i32 i = 0; i < (count); i++)

typedef union {
    u8 halves[KEEPS_QUERIES ? ROWS : ROWS + CELLS][PITCH]; // The queries, and last the buffer.
    Tile tile;
} Memory;

// What a warp keeps of FRAGMENT rows. A lane's `total` is that of its own cells.
typedef struct {
    Left queries[KEEPS_QUERIES ? STEPS : 1];
    Sums mixed[STEPS];
    float top[LANE_ROWS], total[LANE_ROWS];
} Strip;

DEVICE i32 strip_row(i32 strip) { return (thread_index() / WARP * STRIPS + strip) * FRAGMENT; }

// A thread has every THREADS-th octet of the rows that are staged.
DEVICE u32 octet_row(i32 i) { return (u32)(i * THREADS + thread_index()) / ROW_OCTETS; }
DEVICE u32 octet_column(i32 i) { return (u32)(i * THREADS + thread_index()) % ROW_OCTETS * OCTET; }
DEVICE u8 *octet_place(u8 *halves, i32 i) {
    return halves + octet_row(i) * PITCH + 2 * octet_column(i);
}

DEVICE void stage_converted(u8 *halves, Row layout, const Address *rows, i32 count, i32 width) {
    const i32 format = format_of(layout, width), own = count * ROW_OCTETS / THREADS;
    ROLLED for (i32 first = 0; first < own; first += TOGETHER) {
        Octet octets[TOGETHER];
        EACH(i, TOGETHER) {
            const i32 at = MIN(first + i, own - 1);
            octets[i] = fetch(format, moved(layout, rows[octet_row(at)]), octet_column(at), width);
        }
        EACH(i, TOGETHER) {
            const i32 at = MIN(first + i, own - 1);
            float values[OCTET];
            u32 words[4];
            expand(format, octets[i], octet_column(at), values);
            EACH(w, 4) words[w] = pack_halves(values[2 * w], values[2 * w + 1]);
            store_shared(octet_place(halves, at), words);
        }
    }
}

// Starts to load the cells of an f16 cache, for `stage`.
DEVICE void prefetch(Row layout, const Address *cells, i32 width, Octet octets[OWN_OCTETS]) {
    const i32 wanted = format_of(layout, width) == OD_f16 ? width : 0;
    EACH(i, OWN_OCTETS)
    octets[i] = fetch(OD_f16, moved(layout, cells[octet_row(i)]), octet_column(i), wanted);
}

DEVICE void stage(u8 *buffer, Row layout, const Address *cells, i32 width,
                  const Octet octets[OWN_OCTETS]) {
    if (format_of(layout, width) == OD_f16) {
        EACH(i, OWN_OCTETS) store_shared(octet_place(buffer, i), octets[i].words);
    } else {
        stage_converted(buffer, layout, cells, CELLS, width);
    }
}

DEVICE void score_keys(const Memory *memory, const u8 *buffer, const Strip strips[STRIPS],
                       Sums scores[STRIPS][SPREAD]) {
    EACH(s, STRIPS) EACH(n, SPREAD) EACH_SUM(r, c) scores[s][n].at[r][c] = 0.0f;
    EACH(step, STEPS) {
        Left queries[STRIPS];
        EACH(s, STRIPS) {
            queries[s] =
                KEEPS_QUERIES
                    ? strips[s].queries[KEEPS_QUERIES ? step : 0]
                    : load_left(memory->halves[strip_row(s)] + step * FRAGMENT_BYTES, PITCH);
        }
        EACH(n, SPREAD) {
            const Right keys =
                load_right(buffer + n * FRAGMENT * PITCH + step * FRAGMENT_BYTES, PITCH);
            EACH(s, STRIPS) scores[s][n] = multiply_f16(queries[s], keys, scores[s][n]);
        }
    }
}

// Masks the scores of a strip, in the tile from `first`. Most tiles need none of it.
DEVICE void mask(const Directory *directory, const Cells *cells, bool all_held, Run run, u32 first,
                 i32 strip, Sums scores[SPREAD]) {
    EACH(r, LANE_ROWS) {
        const i32 row = strip_row(strip) + sum_row(r);
        const i32 from = directory->spans[row].start - first;
        const i32 to = run.lead <= row && row < run.next ? directory->spans[row].stop - first : 0;
        if (all_held && from <= 0 && to >= CELLS) continue;
        EACH(n, SPREAD) EACH(c, LANE_COLUMNS) {
            const i32 cell = n * FRAGMENT + sum_column(c);
            const bool seen = (from <= cell) & (cell < to) & ((const u8 *)cells->held)[cell];
            scores[n].at[r][c] = seen ? scores[n].at[r][c] : NEGATIVE_INFINITY;
        }
    }
}

// Turns a strip's scores into weights, and shrinks what came before if its top score has grown.
DEVICE void soften(Strip *strip, Sums scores[SPREAD], Left weights[SPREAD]) {
    EACH(r, LANE_ROWS) {
        float most = strip->top[r];
        EACH(n, SPREAD) EACH(c, LANE_COLUMNS) most = fmax(most, scores[n].at[r][c]);
        most = row_max(most);
        if (most != strip->top[r]) {
            const float factor = fast_exp(strip->top[r] - most);
            EACH(step, STEPS) EACH(c, LANE_COLUMNS) strip->mixed[step].at[r][c] *= factor;
            strip->top[r] = most, strip->total[r] *= factor;
        }
        EACH(n, SPREAD) EACH(c, LANE_COLUMNS) {
            scores[n].at[r][c] = fast_exp(scores[n].at[r][c] - most);
            strip->total[r] += scores[n].at[r][c];
        }
    }
    EACH(n, SPREAD) weights[n] = left_from_sums(scores[n]);
}

DEVICE void add_values(const u8 *buffer, Left weights[STRIPS][SPREAD], Strip strips[STRIPS]) {
    EACH(n, SPREAD) EACH(step, STEPS) {
        const Right values =
            load_right_transposed(buffer + n * FRAGMENT * PITCH + step * FRAGMENT_BYTES, PITCH);
        EACH(s, STRIPS)
        strips[s].mixed[step] = multiply_f16(weights[s][n], values, strips[s].mixed[step]);
    }
}

// Adds a run's positions to the strips. It gives 0, or NaN if a score was not finite.
DEVICE float attend(const Attention *call, Directory *directory, Memory *memory, Run run,
                    Strip strips[STRIPS]) {
    const Settings settings = call->settings;
    const Row key = call->keys.layout, value = call->values.layout;
    const i32 depth = settings.depth, width = call->splits.width;
    const bool has_rows = run.lead < strip_row(STRIPS) && strip_row(0) < run.next;
    u8 *buffer = memory->halves[KEEPS_QUERIES ? 0 : ROWS];
    float fault = 0.0f;

    Octet octets[OWN_OCTETS];
    locate(call, directory, 0, run.span, run.span.start, CELLS);
    sync_block();
    prefetch(key, directory->cells[0].keys, depth, octets);
    for (u32 first = run.span.start, now = 0; first < run.span.stop; first += CELLS, now ^= 1) {
        const Cells *cells = directory->cells + now;
        const i32 held = count_held(cells, CELLS);
        locate(call, directory, now ^ 1, run.span, first + CELLS, CELLS);
        stage(buffer, key, cells->keys, depth, octets);
        sync_block();

        prefetch(value, cells->values, width, octets);
        Left weights[STRIPS][SPREAD] = {};
        if (has_rows && held) {
            Sums scores[STRIPS][SPREAD];
            score_keys(memory, buffer, strips, scores);
            EACH(s, STRIPS) {
                EACH(n, SPREAD) EACH_SUM(r, c) {
                    scores[s][n].at[r][c] *= settings.scale;
                    fault += 0.0f * scores[s][n].at[r][c];
                }
                if (settings.softcap != 0.0f) {
                    EACH(n, SPREAD)
                    EACH_SUM(r, c)
                    scores[s][n].at[r][c] = capped(scores[s][n].at[r][c], settings.softcap);
                }
                mask(directory, cells, held == CELLS, run, first, s, scores[s]);
                soften(strips + s, scores[s], weights[s]);
            }
        }
        sync_block();
        stage(buffer, value, cells->values, width, octets);
        sync_block();

        prefetch(key, directory->cells[now ^ 1].keys, depth, octets);
        if (has_rows && held) add_values(buffer, weights, strips);
        sync_block();
    }
    return fault;
}

// Starts a strip from nothing, or from what an earlier window left.
DEVICE void start_strip(const Attention *call, const Directory *directory, Task task, i32 s,
                        Strip *strip) {
    EACH(step, STEPS) EACH_SUM(r, c) strip->mixed[step].at[r][c] = 0.0f;
    EACH(r, LANE_ROWS) {
        const i32 row = strip_row(s) + sum_row(r);
        strip->top[r] = LOWEST, strip->total[r] = 0.0f;
        if (!call->settings.resume || row >= task.rows) continue;
        strip->top[r] = TOP(directory->totals[row]);
        if (sum_column(0) == 0) strip->total[r] = TOTAL(directory->totals[row]);
        const Row sums = moved(task.sums, directory->sums[row]);
        EACH(step, STEPS) EACH(c, LANE_COLUMNS) {
            const i32 column = step * FRAGMENT + sum_column(c);
            if (column < call->splits.width)
                strip->mixed[step].at[r][c] = ELEMENT(float, sums, column);
        }
    }
}

DEVICE void store_strip(const Directory *directory, Task task, i32 width, i32 s,
                        const Strip *strip) {
    EACH(r, LANE_ROWS) {
        const i32 row = strip_row(s) + sum_row(r);
        const float total = row_sum(strip->total[r]);
        if (row >= task.rows) continue;
        if (sum_column(0) == 0) {
            TOP(directory->totals[row]) = strip->top[r], TOTAL(directory->totals[row]) = total;
        }
        const Row sums = moved(task.sums, directory->sums[row]);
        EACH(step, STEPS) EACH(c, LANE_COLUMNS) {
            const i32 column = step * FRAGMENT + sum_column(c);
            if (column < width) ELEMENT(float, sums, column) = strip->mixed[step].at[r][c];
        }
    }
}

KERNEL void attention_flash(ATTENTION_PARAMETERS) {
    SHARED Directory directory;
    SHARED Memory memory;
    SHARED bool needs_f32;
    OPEN_ATTENTION(call, directory);
    if (thread_index() == 0) needs_f32 = false;
    const Task task = take_task(&call, &directory, BLOCK);
    if (!task.rows) return;

    stage_converted(memory.halves[0], row_at(q, 0, 0), directory.q, ROWS, settings.depth);
    sync_block();
    Strip strips[STRIPS];
    EACH(s, STRIPS) {
        start_strip(&call, &directory, task, s, strips + s);
        EACH(step, KEEPS_QUERIES ? STEPS : 0) {
            strips[s].queries[step] =
                load_left(memory.halves[strip_row(s)] + step * FRAGMENT_BYTES, PITCH);
        }
    }

    float fault = 0.0f;
    for (i32 lead = 0; lead < task.rows;) {
        const Run run = run_from(&directory, task, lead, task.rows, task.token_rows, CELLS);
        if (run.span.start < run.span.stop)
            fault += attend(&call, &directory, &memory, run, strips);
        lead = run.next;
    }
    EACH(s, STRIPS) EACH(step, STEPS) EACH_SUM(r, c) fault += 0.0f * strips[s].mixed[step].at[r][c];
    if (fault != 0.0f) needs_f32 = true;
    sync_block();

    if (!needs_f32) {
        EACH(s, STRIPS) store_strip(&directory, task, splits.width, s, strips + s);
        return;
    }
    ROLLED for (i32 base = 0; base < task.rows; base += TILE_ROWS) {
        attend_in_f32(&call, &directory, &memory.tile, task, base);
        sync_block();
    }
}
