// Paged attention with an online softmax. A workgroup takes ROWS queries of one KV head, which are
// several heads of one or more tokens, over one split of the positions. It visits THREADS cells at
// a time, and reads each for all of its queries. attention_merge then joins the splits.
#version 460
#include "kernel.glsl"

#include "table.glsl"

layout(local_size_x = 64) in;

#include "subgroups.glsl"

CONSTANT(1) uint KEY_TYPE = 0;
CONSTANT(2) uint VALUE_TYPE = 0;
CONSTANT(3) bool WIDE = false;
CONSTANT(4) uint QUADS = 1;           // The tile's queries, in groups of four.
CONSTANT(5) uint MOST_KEY_STRIPS = 8; // Sizes the shared memory.
const uint ROWS = 4 * QUADS;

ARGUMENTS {
    Table keys, values;
    Tensor q, pages, spans;
    Tensor partials; // [tokens, heads, splits, value_width + 2]: the mix, its top and its total
    uvec4 grid;      // [tiles of tokens, KV heads, tiles of their query heads, splits]
    uint tokens, tile_tokens, group_heads, tile_heads, key_width, value_width;
    uint sequences, positions, split_positions, page_size, page_count;
    float scale, softcap;
};
INPUT(1, float, q);
INPUT(2, uint, pages);
INPUT(3, int, spans);
OUTPUT(4, float, partials);

#define CACHE_TYPES_ONLY
#include "formats.glsl"
#include "functions.glsl"
#include "powers.glsl"

const int NONE = -1;

shared vec4 queries[ROWS * MOST_KEY_STRIPS * 4]; // [strip][row][column of the strip]
shared ivec3 seen[ROWS];                         // Each row's span, within this split.
shared vec4 weights[THREADS * QUADS];            // [cell][quad]
shared vec4 tops[QUADS], decays[QUADS];
shared Row value_rows[THREADS];
shared vec4 exchange[THREADS];

uvec4 tile;

// To mix values, a thread takes one strip of them, for one quad, from its share of the cells.
uint own_strip, own_quad, own_share, shares, share_threads;
mat4 mixed[4];
vec4 totals;

// The token and the head of row `r`, if the tile has one.
bool find_query(uint r, out uvec2 query) {
    uvec2 within = uvec2(r / tile_heads, tile.z * tile_heads + r % tile_heads);
    query = tile.xy * uvec2(tile_tokens, group_heads) + within;
    return within.x < tile_tokens && query.x < tokens && within.y < group_heads;
}

void stage_queries() {
    uvec2 query;
    if (THREAD < ROWS) {
        ivec3 span = ivec3(NONE, 0, 0);
        if (find_query(THREAD, query)) {
            int first = int(tile.w * split_positions);
            int stop = int(min(first + split_positions, positions));
            span = ivec3(AT(spans, uvec2(query.x, 0)), max(AT(spans, uvec2(query.x, 1)), first),
                         min(AT(spans, uvec2(query.x, 2)), stop));
        }
        bool sees = uint(span.x) < sequences && span.y < span.z && page_count > 0;
        seen[THREAD] = sees ? span : ivec3(NONE, 0, 0);
    }
    if (THREAD < QUADS) tops[THREAD] = vec4(LOWEST);
    for (uint at = THREAD; at < ceil_div(key_width, STRIP) * ROWS * 4; at += THREADS) {
        uint first = at / (4 * ROWS) * STRIP + at % 4 * 4;
        bool real = find_query(at / 4 % ROWS, query);
        vec4 four;
        UNROLL for (uint i = 0; i < 4; i++) {
            four[i] = real && first + i < key_width ? AT(q, uvec3(query, first + i)) : 0;
        }
        queries[at] = four;
    }
}

// This thread scores `position` for every row, with -inf where it is masked. Gives its cell, or
// else the first, so that no load needs a branch.
uint score(int sequence, int position, int stop, out vec4 scores[QUADS]) {
    uint page = AT(pages, uvec2(sequence, min(position, stop - 1) / page_size));
    bool mapped = position < stop && page < page_count;
    uint cell = mapped ? page * page_size + position % page_size : 0;
    Row row = table_row(keys, cell, tile.y);
    UNROLL for (uint i = 0; i < QUADS; i++) scores[i] = vec4(0);
    for (uint n = 0; n * STRIP < key_width; n++) {
        mat4 key = load_strip(KEY_TYPE, WIDE, row, n, key_width);
        UNROLL for (uint r = 0; r < ROWS; r++) {
            uint at = (n * ROWS + r) * 4;
            mat4 query = mat4(queries[at], queries[at + 1], queries[at + 2], queries[at + 3]);
            scores[r / 4][r % 4] += strip_dot(query, key);
        }
    }
    UNROLL for (uint r = 0; r < ROWS; r++) {
        float x = scores[r / 4][r % 4] * scale;
        if (softcap != 0) x = softcap * stable_tanh(x / softcap);
        ivec3 span = seen[r];
        bool sees = mapped && span.x == sequence && span.y <= position && position < span.z;
        scores[r / 4][r % 4] = sees ? x : MINUS_INFINITY;
    }
    return cell;
}

// Updates each row's running maximum, and says by how much its sums so far must shrink.
void raise_tops(vec4 scores[QUADS]) {
    UNROLL for (uint i = 0; i < QUADS; i++) {
        vec4 top = workgroup_max(scores[i]);
        if (THREAD == 0) {
            top = max(top, tops[i]);
            decays[i] = power(tops[i], top);
            tops[i] = top;
        }
    }
    barrier();
}

// A masked cell may hold NaN, so a weight of zero skips it.
void mix_values(uint cells) {
    vec4 decay = decays[own_quad];
    totals *= decay;
    UNROLL for (uint i = 0; i < 4; i++) mixed[i] *= decay[i];
    for (uint cell = own_share; cell < cells && own_share < shares; cell += shares) {
        vec4 weight = weights[cell * QUADS + own_quad];
        mat4 value = load_strip(VALUE_TYPE, WIDE, value_rows[cell], own_strip, value_width);
        totals += weight;
        UNROLL for (uint i = 0; i < 4; i++) {
            if (weight[i] != 0) mixed[i] += weight[i] * value;
        }
    }
}

// Visits what the rows of `sequence` see, unless a row before `leader` has done so.
void attend(int sequence, uint leader) {
    int start = seen[leader].y, stop = seen[leader].z;
    for (uint r = 0; r < ROWS; r += tile_heads) {
        ivec3 span = seen[r];
        if (span.x != sequence) continue;
        if (r < leader) return;
        start = min(start, span.y), stop = max(stop, span.z);
    }
    for (; start < stop; start += int(THREADS)) {
        vec4 scores[QUADS];
        uint cell = score(sequence, start + int(THREAD), stop, scores);
        raise_tops(scores);
        UNROLL for (uint i = 0; i < QUADS; i++) weights[THREAD * QUADS + i] =
            power(scores[i], tops[i]);
        value_rows[THREAD] = table_row(values, cell, tile.y);
        barrier();
        mix_values(min(THREADS, stop - start));
    }
}

// Sums `x` over the shares of the cells. The threads of the first share get the result.
vec4 join_shares(vec4 x) {
    exchange[THREAD] = x;
    barrier();
    for (uint s = 1; s < shares && own_share == 0; s++) x += exchange[THREAD + s * share_threads];
    barrier();
    return x;
}

// The sums shift down one place after each store, since a run-time index would spill them.
void store_partials() {
    totals = join_shares(totals);
    KEEP_LOOP for (uint i = 0; i < 4; i++) {
        uvec2 query;
        bool stores = find_query(4 * own_quad + i, query) && own_share == 0;
        uvec3 place = uvec3(query, tile.w);
        mat4 strip = mixed[0];
        KEEP_LOOP for (uint column = 0; column < 4; column++) {
            uint e = own_strip * STRIP + 4 * column;
            vec4 four = join_shares(strip[0]);
            UNROLL for (uint j = 0; j < 4; j++) {
                if (stores && e + j < value_width) AT(partials, uvec4(place, e + j)) = four[j];
            }
            strip = mat4(strip[1], strip[2], strip[3], vec4(0));
        }
        if (stores && own_strip == 0) {
            AT(partials, uvec4(place, value_width)) = tops[own_quad][i];
            AT(partials, uvec4(place, value_width + 1)) = totals.x;
        }
        UNROLL for (uint j = 0; j < 3; j++) mixed[j] = mixed[j + 1];
        totals = totals.yzwx;
    }
}

void run(uint group) {
    tile = unravel(group, grid);
    uint strips = ceil_div(value_width, STRIP);
    share_threads = strips * QUADS, shares = THREADS / share_threads;
    own_strip = THREAD % strips, own_quad = THREAD / strips % QUADS;
    own_share = THREAD / share_threads;
    totals = vec4(0);
    UNROLL for (uint i = 0; i < 4; i++) mixed[i] = mat4(0);

    stage_queries();
    barrier();
    for (uint leader = 0; leader < ROWS; leader += tile_heads) {
        if (seen[leader].x != NONE) attend(seen[leader].x, leader);
    }
    store_partials();
}
