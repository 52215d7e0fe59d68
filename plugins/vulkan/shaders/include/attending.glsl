// What the kernels of paged attention share. A tile has up to ROWS queries of one KV head, which
// are several heads of one or more tokens. A workgroup takes those that are of one sequence, over
// one split of the positions that they see, CELLS at a time. attention_merge then joins the splits.
//
// The grid is sized for the worst spans. A workgroup that the real ones leave idle ends at once.
#include "table.glsl"

CONSTANT(1) uint KEY_TYPE = 0;
CONSTANT(2) uint VALUE_TYPE = 0;

ARGUMENTS {
    Table keys, values;
    Tensor q, pages, spans;
    Tensor mixes;       // [tokens, heads, splits, value_width]
    Tensor softmaxes;   // [tokens, heads, splits, 2 * parts]: the top and the total of each part
    Tensor used_splits; // [tokens]
    uvec4 grid;         // [splits, tiles of heads, sequences in a tile, tiles of tokens]
    uvec4 head_grid;    // [1, KV heads, tiles of their query heads, parts of the values]
    uint tokens, tile_tokens, group_heads, tile_heads, key_width, value_width;
    uint sequences, positions, page_size, page_count, shortest_split;
    float scale, softcap;
};
INPUT(1, float, q);
INPUT(2, uint, pages);
INPUT(3, int, spans);
OUTPUT(4, float, mixes);
OUTPUT(5, float, softmaxes);
OUTPUT(6, uint, used_splits);

#define CACHE_TYPES_ONLY
#include "formats.glsl"
#include "functions.glsl"
#include "powers.glsl"

const uint NONE = ~0u;

shared uvec3 token_spans[ROWS]; // The sequence is NONE for a token that sees nothing.

uint first_token, token_count, kv_head, head_tile, value_part;
uint sequence, split, start, stop;

uvec3 span_of(uint token) {
    uint own = AT(spans, uvec2(token, 0));
    int first = max(AT(spans, uvec2(token, 1)), 0);
    int end = min(AT(spans, uvec2(token, 2)), int(positions));
    return own < sequences && first < end && page_count > 0 ? uvec3(own, first, end) : uvec3(NONE);
}

// Sets the variables above, and says whether the workgroup has anything to do.
bool find_split(uint group) {
    uvec4 place = unravel(group, grid), heads = unravel(place.y, head_grid);
    split = place.x, kv_head = heads.y, head_tile = heads.z, value_part = heads.w;
    first_token = (grid.w - 1 - place.w) * tile_tokens; // Later tokens see more, so they go first.
    token_count = min(tile_tokens, tokens - first_token);
    uint turn = place.z;
    bool counts_splits = place.xy == uvec2(0) && THREAD < token_count;

    uvec3 own = THREAD < token_count ? span_of(first_token + THREAD) : uvec3(NONE);
    if (THREAD < ROWS) token_spans[THREAD] = own;
    if (counts_splits && turn == 0 && own.x == NONE) AT(used_splits, first_token + THREAD) = 0;
    barrier();

    // There is a turn for each sequence, or else for each token, of which a sequence's first acts.
    bool by_token = sequences > tile_tokens;
    sequence = by_token ? token_spans[turn].x : turn;
    uint leader = NONE, first = NONE, end = 0;
    for (uint t = 0; t < token_count; t++) {
        uvec3 span = token_spans[t];
        if (span.x != sequence) continue;
        leader = min(leader, t), first = min(first, span.y), end = max(end, span.z);
    }
    if (sequence == NONE || leader == NONE || (by_token && leader != turn)) return false;

    uint size = max(ceil_div(ceil_div(end - first, grid.x), CELLS) * CELLS, shortest_split);
    uint used = ceil_div(end - first, size);
    if (counts_splits && own.x == sequence) AT(used_splits, first_token + THREAD) = used;
    start = first + split * size, stop = min(start + size, end);
    return split < used;
}

// Whether row `r` of the tile is this workgroup's, with its token and its head.
bool find_query(uint r, out uvec2 query) {
    uvec2 within = uvec2(r / tile_heads, head_tile * tile_heads + r % tile_heads);
    query = uvec2(first_token, kv_head * group_heads) + within;
    return token_spans[within.x].x == sequence && within.y < group_heads;
}

// The positions of this split that row `r` sees, as a start and a stop.
uvec2 seen_by(uint r) {
    uvec2 query;
    return find_query(r, query) ? clamp(token_spans[r / tile_heads].yz, start, stop) : uvec2(0);
}

// The page is loaded apart from its use, so that it can be asked for a visit ahead.
uint page_at(uint position) {
    return AT(pages, uvec2(sequence, min(position, stop - 1) / page_size));
}

// The cell of a position in that page, or NONE.
uint cell_at(uint position, uint page) {
    return position < stop && page < page_count ? page * page_size + position % page_size : NONE;
}

// For NONE it gives the first cell's row, so that no load needs a branch.
Row row_of(Table table, uint cell) { return table_row(table, cell == NONE ? 0 : cell, kv_head); }

mat2x4 widen(const uint type, uvec4 octet) {
    return mat2x4(widen(type, octet.xy), widen(type, octet.zw));
}

// Eight elements of a cell, which is of blocks or else dense and aligned.
mat2x4 load_eight(const uint type, Row row, uint n) {
    if (is_block(type)) {
        Strip strip = unpack(type, row, n / 2);
        if (n % 2 == 1) strip.codes.xy = strip.codes.zw;
        return mat2x4(dequantize(type, strip, 0), dequantize(type, strip, 1));
    }
    if (is_16_bit(type)) return widen(type, quad_at(row, row.offset + 16 * n));
    return mat2x4(uintBitsToFloat(quad_at(row, row.offset + 32 * n)),
                  uintBitsToFloat(quad_at(row, row.offset + 32 * n + 16)));
}

vec4 scaled(vec4 scores) {
    scores *= scale;
    if (softcap != 0) {
        UNROLL for (uint i = 0; i < 4; i++) scores[i] = softcap * stable_tanh(scores[i] / softcap);
    }
    return scores;
}

void store_softmax(uvec2 query, float top, float total) {
    AT(softmaxes, uvec4(query, split, 2 * value_part)) = top;
    AT(softmaxes, uvec4(query, split, 2 * value_part + 1)) = total;
}
