// Flash attention on matrix units: f16 operands, f32 sums, and an online softmax in registers.
//
// Each warp has its own rows. The keys and then the values of a tile pass through one buffer. From
// an f16 cache, each loads while the other is multiplied. All operands' rows are dense.
//
// An operand past 65,504 becomes infinite, and a NaN in a masked cell gets past its zero weight.
// Either leaves a score or a sum that is not finite, and the block then does its task again in f32.

#define WIDTH (SIZE <= 64 ? 64 : SIZE <= 128 ? 128 : 256)

// The widest heads' sums fill half of the registers, so their queries stay in shared memory.
#define KEEPS_QUERIES (SIZE <= 128)
#if !KEEPS_QUERIES
#define CELLS 16
#elif SIZE > 80 && !defined(__CUDA_ARCH__)
#define CELLS 32 // AMD's fragments take more registers.
#else
#define CELLS 64
#endif

#include "attention_f32.h"
#include "flash_staging.h"

// The fragments along a warp's rows, along a head, and along a tile's cells.
#define STRIPS (ROWS / FRAGMENT / WARPS)
#define STEPS (SIZE / FRAGMENT)
#define SPREAD (CELLS / FRAGMENT)

#define BUFFER_START (KEEPS_QUERIES ? 0 : ROWS * PITCH)

typedef union {
    u8 halves[MAX(ROWS * PITCH, BUFFER_START + BUFFER_BYTES)]; // It starts with the queries.
    Tile tile;
} Memory;

// What a warp keeps of FRAGMENT rows. A lane's `total` is that of its own cells.
typedef struct {
    Left queries[KEEPS_QUERIES ? STEPS : 1];
    Sums mixed[STEPS];
    float top[LANE_ROWS], total[LANE_ROWS];
} Strip;

DEVICE i32 strip_row(i32 strip) { return (thread_index() / WARP * STRIPS + strip) * FRAGMENT; }

DEVICE Left load_queries(const Memory *memory, i32 strip, i32 step) {
    return load_left(memory->halves + strip_row(strip) * PITCH + step * FRAGMENT_BYTES, PITCH);
}

DEVICE void score_keys(const Memory *memory, const u8 *buffer, const Strip strips[STRIPS],
                       Sums scores[STRIPS][SPREAD]) {
    EACH(s, STRIPS) EACH(n, SPREAD) EACH_SUM(r, c) scores[s][n].at[r][c] = 0.0f;
    EACH(step, STEPS) {
        Left queries[STRIPS];
        EACH(s, STRIPS) {
            queries[s] = KEEPS_QUERIES ? strips[s].queries[KEEPS_QUERIES ? step : 0]
                                       : load_queries(memory, s, step);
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
    // Cells count from this lane's first, so that each score's is a constant.
    const u8 *held = (const u8 *)cells->held + sum_column(0);
    EACH(r, LANE_ROWS) {
        const i32 row = strip_row(strip) + sum_row(r);
        const Span span = directory->spans[row];
        const u32 stop = run.lead <= row && row < run.next ? span.stop : 0;
        if (all_held && span.start <= first && first + CELLS <= stop) continue;
        const u32 origin = first + sum_column(0);
        const u32 from = MAX(span.start, origin) - origin, to = MAX(stop, origin) - origin;
        EACH(n, SPREAD) EACH(c, LANE_COLUMNS) {
            const u32 cell = n * FRAGMENT + column_of_lane(0, c);
            const bool seen = (from <= cell) & (cell < to) & held[cell];
            scores[n].at[r][c] = seen ? scores[n].at[r][c] : NEGATIVE_INFINITY;
        }
    }
}

// Turns a strip's scores into weights, and shrinks what came before if its top score has grown.
DEVICE void update_softmax(Strip *strip, Sums scores[SPREAD], Left weights[SPREAD]) {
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
            scores[n].at[r][c] *= SUBNORMAL_GAIN;
        }
    }
    EACH(n, SPREAD) weights[n] = left_from_sums(scores[n]);
}

DEVICE void add_values(const u8 *buffer, Left weights[STRIPS][SPREAD], Strip strips[STRIPS]) {
    EACH(n, SPREAD) EACH(step, STEPS) {
        const Right values = load_values(buffer, n, step);
        EACH(s, STRIPS) {
            strips[s].mixed[step] = multiply_f16(weights[s][n], values, strips[s].mixed[step]);
        }
    }
}

// Adds a run's positions to the strips. It gives 0, or NaN if a score was not finite.
DEVICE float attend(const Attention *call, Directory *directory, Memory *memory, Run run,
                    Strip strips[STRIPS]) {
    const Settings settings = call->settings;
    const Row key = call->keys.layout, value = call->values.layout;
    const i32 depth = settings.depth, width = call->splits.width;
    const bool has_rows = run.lead < strip_row(STRIPS) && strip_row(0) < run.next;
    u8 *buffer = memory->halves + BUFFER_START;
    float fault = 0.0f;

    Pair pairs[PASSES];
    locate(call, directory, 0, run.span, run.span.start, CELLS);
    sync_block();
    prefetch(key, directory->cells[0].keys, depth, pairs);
    for (u32 first = run.span.start, now = 0; first < run.span.stop; first += CELLS, now ^= 1) {
        const Cells *cells = directory->cells + now;
        const i32 held = count_held(cells, CELLS);
        locate(call, directory, now ^ 1, run.span, first + CELLS, CELLS);
        stage(buffer, false, key, cells->keys, depth, pairs);
        sync_block();

        prefetch(value, cells->values, width, pairs);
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
                    EACH(n, SPREAD) EACH_SUM(r, c) {
                        scores[s][n].at[r][c] = capped(scores[s][n].at[r][c], settings.softcap);
                    }
                }
                mask(directory, cells, held == CELLS, run, first, s, scores[s]);
                update_softmax(strips + s, scores[s], weights[s]);
            }
        }
        sync_block();
        stage(buffer, TRANSPOSES_VALUES, value, cells->values, width, pairs);
        sync_block();

        prefetch(key, directory->cells[now ^ 1].keys, depth, pairs);
        if (has_rows && held) add_values(buffer, weights, strips);
        sync_block();
    }
    return fault;
}

DEVICE void start_strip(const Memory *memory, i32 s, Strip *strip) {
    EACH(step, KEEPS_QUERIES ? STEPS : 0) strip->queries[step] = load_queries(memory, s, step);
    EACH(step, STEPS) EACH_SUM(r, c) strip->mixed[step].at[r][c] = 0.0f;
    EACH(r, LANE_ROWS) strip->top[r] = LOWEST, strip->total[r] = 0.0f;
}

DEVICE void store_strip(const Attention *call, const Directory *directory, Task task, i32 s,
                        const Strip *strip) {
    EACH(r, LANE_ROWS) {
        const i32 row = strip_row(s) + sum_row(r);
        const Totals all = with_earlier(call->settings, directory->totals[row], strip->top[r],
                                        row_sum(strip->total[r]));
        sync_block(); // All that share the earlier totals have now read them.
        if (row >= task.rows) continue;
        if (sum_column(0) == 0) store_totals(directory->totals[row], all);
        const Row sums = moved(task.sums, directory->sums[row]);
        EACH(step, STEPS) EACH(c, LANE_COLUMNS) {
            const i32 column = value_column(step * FRAGMENT + sum_column(c));
            const float sum = all.factor / SUBNORMAL_GAIN * strip->mixed[step].at[r][c];
            if (column < call->splits.width) store_sum(sums, column, sum, all.earlier_factor);
        }
    }
}

KERNEL void attention_flash(ATTENTION_PARAMETERS) {
    SHARED Directory directory;
    SHARED Memory memory;
    SHARED bool needs_f32;
    OPEN_ATTENTION(call, directory);
    if (thread_index() == 0) needs_f32 = false;
    Task task = take_task(&call, &directory, BLOCK);
    if (!task.rows) return;
    task.sums.step = sizeof(float); // As a constant, it keeps addresses out of the registers.

    stage_converted(memory.halves, false, make_row(NOWHERE, sizeof(float), OD_f32, true),
                    directory.q, ROWS, settings.depth);
    sync_block();
    Strip strips[STRIPS];
    EACH(s, STRIPS) start_strip(&memory, s, strips + s);

    float fault = 0.0f;
    for (i32 lead = 0; lead < task.rows;) {
        const Run run = run_from(&directory, task, lead, CELLS);
        if (run.span.start < run.span.stop)
            fault += attend(&call, &directory, &memory, run, strips);
        lead = run.next;
    }
    EACH(s, STRIPS) EACH(step, STEPS) EACH_SUM(r, c) fault += 0.0f * strips[s].mixed[step].at[r][c];
    if (fault != 0.0f) needs_f32 = true;
    sync_block();

    if (!needs_f32) {
        EACH(s, STRIPS) store_strip(&call, &directory, task, s, strips + s);
        return;
    }
    ROLLED for (i32 base = 0; base < task.rows; base += TILE_ROWS) {
        attend_in_f32(&call, &directory, &memory.tile, task, base, CELLS);
    }
}
