// What lies between the projections of Q, K and V and their attention: up to three chains, each
// with some of an `rms_norm` of each head, RoPE, and a store to a cache.
//
// A block takes a few heads of one token in one chain. A team of threads keeps a head, of up to
// WIDEST values, in shared memory.

#include "cache.h"
#include "norms.h"
#include "rope.h"

#define TEAMS (THREADS / TEAM)
#define TEAM_QUADS(first) for (i32 first = 4 * lane; first < width; first += 4 * TEAM)

// The bits of a chain's `stages`. KEEPS stores its result in `out`.
enum { NORMALIZES = 1, TURNS = 2, KEEPS = 4, CACHES = 8 };

// One that is absent has no heads. `cells` is the number of rows in the cache.
#define CHAIN(c)                                                                                   \
    VIEW(c##_x), VIEW(c##_weight), VIEW(c##_out), VIEW(c##_cache), i64 c##_cells, i32 c##_heads,   \
        i32 c##_width, i32 c##_stages, float c##_eps
#define OWN(name) ONE_OF(chain, c0_##name, c1_##name, c2_##name)
#define OWN_VIEW(name) VIEW_OF(chain, c0_##name, c1_##name, c2_##name)

KERNEL void heads(GRID, CHAIN(c0), CHAIN(c1), CHAIN(c2), VIEW(cosines), VIEW(sines), VIEW(ids),
                  i32 pairs, i32 adjacent) {
    SHARED float staged[TEAMS][WIDEST];
    SHARED float squares[TEAMS][TEAM];
    OPEN(cosines);
    OPEN(sines);
    OPEN(ids);
    const i32 stop0 = CEIL_DIV(c0_heads, TEAMS), stop1 = stop0 + CEIL_DIV(c1_heads, TEAMS);
    i64 token = BLOCK;
    const i32 group = peel(&token, stop1 + CEIL_DIV(c2_heads, TEAMS));
    const i32 chain = (group >= stop0) + (group >= stop1);
    const i32 team = thread_index() / TEAM, lane = thread_index() % TEAM;
    const i32 head = (group - ONE_OF(chain, 0, stop0, stop1)) * TEAMS + team;
    // A team past the last head only keeps the others company at the barriers.
    const bool idle = head >= OWN(heads);
    const i32 width = idle ? 0 : OWN(width), stages = idle ? 0 : OWN(stages);
    const i32 id = stages & CACHES ? ENTRY(i32, ids, 0, token) : -1;
    LOCAL float *own = staged[team];

    float values[RUN], sum = 0.0f;
    TEAM_QUADS(first) {
        load4(row_at(OWN_VIEW(x), token, head), first, width, values);
        sum = add_squares(sum, values, 0.0f, first, width);
        UNROLL for (i32 i = 0; i < 4; i++) own[first + i] = values[i];
    }
    squares[team][lane] = sum;
    sync_block();

    if (stages & NORMALIZES) {
        sum = 0.0f;
        UNROLL for (i32 i = 0; i < TEAM; i++) sum += squares[team][i];
        const float scale = norm_scale(sum, width, OWN(eps));
        TEAM_QUADS(first) {
            UNROLL for (i32 i = 0; i < 4; i++) values[i] = own[first + i];
            normalize4(values, 0.0f, scale, row_at(OWN_VIEW(weight), 0, 0), first, width);
            UNROLL for (i32 i = 0; i < 4; i++) own[first + i] = values[i];
        }
    }
    sync_block();

    for (i32 pair = lane; pair < (stages & TURNS ? pairs : 0); pair += TEAM) {
        const Turn turn = find_turn(cosines, sines, token, pair, pairs, adjacent);
        float a = own[turn.first], b = own[turn.second];
        apply_turn(turn, &a, &b);
        own[turn.first] = a, own[turn.second] = b;
    }
    sync_block();

    if (stages & KEEPS) {
        TEAM_QUADS(first) {
            UNROLL for (i32 i = 0; i < 4; i++) values[i] = own[first + i];
            store4(row_at(OWN_VIEW(out), token, head), first, width, values);
        }
    }
    if (0 <= id && id < OWN(cells)) {
        for (i32 run = lane; run * RUN < width; run += TEAM) {
            UNROLL for (i32 i = 0; i < RUN; i++) values[i] = own[run * RUN + i];
            store_run(row_at(OWN_VIEW(cache), id, head), run, width, values);
        }
    }
}
