// Attention for one token, which memory bounds. It needs no shuffles.
//
// A team has a lane for each octet of a cell, and keeps an online softmax of its own over four
// cells of each tile. Each lane multiplies its octets for all the rows, straight from the registers
// that it loaded. The values load while the keys are scored, and the next keys while the values are
// mixed. With F16, the keys and the values are both of that type.

#include "attention.h"
#include "octets.h"

#define TEAM_CELLS 4
#define FEWEST_LANES (THREADS * TEAM_CELLS / MOST_CELLS)
#define MOST_LANES (256 / ROWS)

// A float4 of `partials` or `weights` is for a team's four cells. For each team and row, one thread
// adds up the lanes' scores and keeps the softmax: the keeper, which is `team * ROWS + row`.
typedef struct {
    float4 queries[ROWS][2][MOST_LANES];
    float4 partials[ROWS][THREADS];
    float4 weights[THREADS / FEWEST_LANES * ROWS];
    float factors[THREADS / FEWEST_LANES * ROWS];
    Totals totals[ROWS];
} Tile;

typedef struct {
    i32 lanes;     // In each team. It is a power of two.
    i32 count;     // The teams in a block.
    i32 own, lane; // This thread's team, and its place there.
} Teams;

DEVICE Teams form_teams(i32 size) {
    i32 lanes = FEWEST_LANES;
    while (lanes * OCTET < size) lanes *= 2;
    const Teams teams = {lanes, THREADS / lanes, thread_index() / lanes, thread_index() % lanes};
    return teams;
}

DEVICE float4 add_quads(float4 a, float4 b) {
    a.x += b.x, a.y += b.y, a.z += b.z, a.w += b.w;
    return a;
}

DEVICE void fetch_cells(Teams teams, Row layout, LOCAL const Address *cells, i32 width,
                        Octet octets[TEAM_CELLS]) {
    UNROLL for (i32 c = 0; c < TEAM_CELLS; c++) {
        const Row row = moved(layout, cells[teams.own * TEAM_CELLS + c]);
        octets[c] = fetch(row, teams.lane * OCTET, width);
    }
}

DEVICE void expand_cells(Teams teams, i32 type, const Octet octets[TEAM_CELLS],
                         float values[TEAM_CELLS][OCTET]) {
    UNROLL for (i32 c = 0; c < TEAM_CELLS; c++)
        expand(type, octets[c], teams.lane * OCTET, values[c]);
}

DEVICE void score(LOCAL Tile *tile, Teams teams, float keys[TEAM_CELLS][OCTET]) {
    UNROLL for (i32 row = 0; row < ROWS; row++) {
        const float4 low = tile->queries[row][0][teams.lane],
                     high = tile->queries[row][1][teams.lane];
        float sums[TEAM_CELLS];
        UNROLL for (i32 c = 0; c < TEAM_CELLS; c++) {
            sums[c] = add_dot(add_dot(0.0f, low, as_quad(keys[c])), high, as_quad(keys[c] + 4));
        }
        tile->partials[row][thread_index()] = as_quad(sums);
    }
}

// A keeper's step. It leaves the weights, and in `factors` how the earlier ones shrank.
DEVICE void weigh(LOCAL Tile *tile, Teams teams, LOCAL const Cells *cells, Settings settings,
                  float *top, float *total) {
    const i32 keeper = thread_index(), team = keeper / ROWS;
    LOCAL const float4 *partials = tile->partials[keeper % ROWS] + team * teams.lanes;
    float x[TEAM_CELLS] = {0}, most = *top;
    float4 sums = as_quad(x);
    for (i32 first = 0; first < teams.lanes; first += FEWEST_LANES) {
        // Each keeper starts at another lane, so that no banks conflict.
        UNROLL for (i32 i = 0; i < FEWEST_LANES; i++) {
            sums = add_quads(sums, partials[first + (i ^ keeper % FEWEST_LANES)]);
        }
    }
    x[0] = sums.x, x[1] = sums.y, x[2] = sums.z, x[3] = sums.w;
    UNROLL for (i32 c = 0; c < TEAM_CELLS; c++) {
        x[c] *= settings.scale;
        if (settings.softcap != 0.0f) x[c] = capped(x[c], settings.softcap);
        if (cells->keys[team * TEAM_CELLS + c] == NOWHERE) x[c] = NEGATIVE_INFINITY;
        most = fmax(most, x[c]);
    }
    const float factor = exp(*top - most);
    UNROLL for (i32 c = 0; c < TEAM_CELLS; c++) x[c] = exp(x[c] - most);
    *top = most, *total = *total * factor + (x[0] + x[1] + x[2] + x[3]);
    tile->weights[keeper] = as_quad(x), tile->factors[keeper] = factor;
}

// All rows have one span, so a masked cell was never loaded, and its zeros are safe to multiply.
DEVICE void mix_values(LOCAL Tile *tile, Teams teams, float values[TEAM_CELLS][OCTET],
                       float mixed[ROWS][OCTET]) {
    UNROLL for (i32 row = 0; row < ROWS; row++) {
        const float4 w = tile->weights[teams.own * ROWS + row];
        const float factor = tile->factors[teams.own * ROWS + row];
        UNROLL for (i32 i = 0; i < OCTET; i++) {
            mixed[row][i] = mixed[row][i] * factor + w.x * values[0][i] + w.y * values[1][i] +
                            w.z * values[2][i] + w.w * values[3][i];
        }
    }
}

// Joins the teams' softmaxes, and stores the task's totals and sums.
DEVICE void join_teams(const Attention *call, LOCAL Directory *directory, LOCAL Tile *tile,
                       Task task, Teams teams, float top, float total, float mixed[ROWS][OCTET]) {
    const i32 thread = thread_index(), keepers = teams.count * ROWS;
    LOCAL float *tops = (LOCAL float *)tile->partials, *totals = tops + THREADS;
    tops[thread] = top, totals[thread] = total;
    sync_block();
    if (thread < keepers) {
        float most = top, sum = 0.0f;
        for (i32 at = thread % ROWS; at < keepers; at += ROWS) most = fmax(most, tops[at]);
        tile->factors[thread] = exp(top - most);
        if (thread < task.rows) {
            for (i32 at = thread; at < keepers; at += ROWS)
                sum += totals[at] * exp(tops[at] - most);
            tile->totals[thread] =
                with_earlier(call->settings, directory->totals[thread], most, sum);
            store_totals(directory->totals[thread], tile->totals[thread]);
        }
    }
    UNROLL for (i32 first = 0; first < OCTET; first += 4) {
        sync_block();
        UNROLL for (i32 row = 0; row < ROWS; row++) {
            const float factor = tile->factors[teams.own * ROWS + row];
            UNROLL for (i32 i = 0; i < 4; i++) mixed[row][first + i] *= factor;
            tile->partials[row][thread] = as_quad(mixed[row] + first);
        }
        sync_block();
        for (i32 row = teams.own; row < task.rows; row += teams.count) {
            float4 sum = tile->partials[row][teams.lane];
            for (i32 at = teams.lane + teams.lanes; at < THREADS; at += teams.lanes) {
                sum = add_quads(sum, tile->partials[row][at]);
            }
            const float sums[4] = {sum.x, sum.y, sum.z, sum.w};
            const Totals all = tile->totals[row];
            UNROLL for (i32 i = 0; i < 4; i++) {
                const i32 column = teams.lane * OCTET + first + i;
                if (column >= call->splits.width) continue;
                store_sum(moved(task.sums, directory->sums[row]), column, all.factor * sums[i],
                          all.earlier_factor);
            }
        }
    }
}

KERNEL void attention_decode(ATTENTION_PARAMETERS) {
    SHARED Directory directory;
    SHARED Tile tile;
    OPEN_ATTENTION(call, directory);
    const Task task = take_task(&call, &directory, BLOCK);
    if (!task.rows) return;

    const i32 thread = thread_index(), depth = settings.depth, width = splits.width;
    const Teams teams = form_teams(MAX(depth, width));
    const i32 cells = teams.count * TEAM_CELLS, column = teams.lane * OCTET;
    const Span span = run_from(&directory, task, 0, cells).span;
    locate(&call, &directory, 0, span, span.start, cells);
    for (i32 row = teams.own; row < ROWS; row += teams.count) {
        float x[OCTET];
        load8(moved(row_at(q, 0, 0), directory.q[row]), column, row < task.rows ? depth : 0, x);
        UNROLL for (i32 i = 0; i < 2; i++) tile.queries[row][i][teams.lane] = as_quad(x + 4 * i);
    }

    float top = LOWEST, total = 0.0f, mixed[ROWS][OCTET] = {{0}};
    sync_block();

    Row key = call.keys.layout, value = call.values.layout;
    if (F16) key.type = value.type = OD_f16;
    Octet key_octets[TEAM_CELLS], value_octets[TEAM_CELLS];
    float expanded[TEAM_CELLS][OCTET];
    fetch_cells(teams, key, directory.cells[0].keys, depth, key_octets);
    for (u32 first = span.start, now = 0; first < span.stop; first += cells, now ^= 1) {
        fetch_cells(teams, value, directory.cells[now].values, width, value_octets);
        locate(&call, &directory, now ^ 1, span, first + cells, cells);
        expand_cells(teams, key.type, key_octets, expanded);
        score(&tile, teams, expanded);
        sync_block();
        fetch_cells(teams, key, directory.cells[now ^ 1].keys, depth, key_octets);
        if (thread < teams.count * ROWS)
            weigh(&tile, teams, directory.cells + now, settings, &top, &total);
        sync_block();
        expand_cells(teams, value.type, value_octets, expanded);
        mix_values(&tile, teams, expanded, mixed);
    }
    join_teams(&call, &directory, &tile, task, teams, top, total, mixed);
    sync_block(); // A kernel must end with one if some of its blocks skip the others.
}
