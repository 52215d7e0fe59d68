// Paged attention in f32, with an online softmax. It serves decoding, where memory bounds it, and
// any step that attention_f16 does not. Each cell is read once for all the queries of the tile.
#version 460
#include "kernel.glsl"

layout(local_size_x = 64) in;

#include "subgroups.glsl"

CONSTANT(3) bool WIDE = false;
CONSTANT(4) uint QUADS = 1;           // The tile's queries, in groups of four.
CONSTANT(5) uint MOST_KEY_STRIPS = 8; // Sizes the shared memory.
const uint ROWS = 4 * QUADS, CELLS = THREADS;
// A thread loads strips of this many cells before it uses any, which keeps enough bytes in flight.
// Larger tiles have more arithmetic to hide a load behind, and fewer registers to spare.
const uint BATCH = WIDE ? 4 / QUADS : 1;

#include "attending.glsl"
#include "octets.glsl"

// Values of 16 bits wait in the registers as they were loaded, so twice as many fit.
const bool VALUES_OF_16_BITS = VALUE_TYPE == OD_f16 || VALUE_TYPE == OD_bf16;
const bool HOLDS_OCTETS = WIDE && VALUES_OF_16_BITS;
const uint VALUE_BATCH = HOLDS_OCTETS ? 2 * BATCH : BATCH;
const uint PART_OCTETS = THREADS; // Wider values are mixed by several workgroups.

// The queries, as [row][column of the strip][strip]. At the end the threads' mixes take their
// place, since shared memory bounds how many workgroups run at once.
const uint QUERY_QUADS = ROWS * 4 * MOST_KEY_STRIPS, MIX_QUADS = 2 * THREADS;
shared vec4 staged[QUERY_QUADS > MIX_QUADS ? QUERY_QUADS : MIX_QUADS];
shared uvec2 seen[ROWS];
shared Row key_rows[CELLS], value_rows[CELLS];
shared vec4 weights[QUADS * CELLS];

vec4 tops[QUADS], totals[QUADS]; // The totals are of this thread's own cells.

// To mix values, a thread takes one octet of them, for one quad, from its share of the cells.
uint value_octets, own_octet, own_quad, own_share, shares;
mat2x4 mixed[4];

void stage_queries() {
    if (THREAD < ROWS) seen[THREAD] = seen_by(THREAD);
    for (uint at = THREAD; at < QUERY_QUADS; at += THREADS) {
        uint n = at % MOST_KEY_STRIPS, column = at / MOST_KEY_STRIPS % 4;
        uvec2 query;
        bool real = find_query(at / MOST_KEY_STRIPS / 4, query);
        vec4 four = vec4(0);
        if (real) {
            // A branch for each would make each load wait for the last.
            UNROLL for (uint i = 0, d = n * STRIP + 4 * column; i < 4; i++, d++) {
                four[i] = mix(0, AT(q, uvec3(query, min(d, max(key_width, 1) - 1))), d < key_width);
            }
        }
        staged[at] = four;
    }
}

// A strip as it was loaded, in one of these forms. A batch of them in f32 would spill.
struct KeyStrip {
    Strip block;
    uvec4 octets[2];
    mat4 floats;
};

KeyStrip load_key_strip(Row row, uint n) {
    KeyStrip strip;
    if (is_block(KEY_TYPE)) {
        strip.block = unpack(KEY_TYPE, row, n);
    } else if (WIDE && is_16_bit(KEY_TYPE)) {
        uint at = row.offset + 32 * n;
        strip.octets = uvec4[](quad_at(row, at), quad_at(row, at + 16));
    } else {
        strip.floats = load_strip(KEY_TYPE, WIDE, row, n, key_width);
    }
    return strip;
}

vec4 key_column(KeyStrip strip, uint i) {
    if (is_block(KEY_TYPE)) return dequantize(KEY_TYPE, strip.block, i);
    if (!WIDE || !is_16_bit(KEY_TYPE)) return strip.floats[i];
    return widen(KEY_TYPE, i % 2 == 0 ? strip.octets[i / 2].xy : strip.octets[i / 2].zw);
}

void add_dot(inout float sum, vec4 a, vec4 b) {
    sum = fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// The dot products of cell THREAD with every row. A team of BATCH threads shares out the strips of
// its cells, so that together they load adjacent bytes.
void score(out vec4 scores[QUADS]) {
    uint member = THREAD % BATCH;
    vec4 sums[BATCH * QUADS];
    UNROLL for (uint i = 0; i < BATCH * QUADS; i++) sums[i] = vec4(0);
    for (uint n = member; n * STRIP < key_width; n += BATCH) {
        KeyStrip strips[BATCH];
        UNROLL for (uint c = 0; c < BATCH; c++) {
            strips[c] = load_key_strip(key_rows[THREAD - member + c], n);
        }
        UNROLL for (uint i = 0; i < 4; i++) {
            vec4 fours[BATCH];
            UNROLL for (uint c = 0; c < BATCH; c++) fours[c] = key_column(strips[c], i);
            UNROLL for (uint r = 0; r < ROWS; r++) {
                vec4 query = staged[(4 * r + i) * MOST_KEY_STRIPS + n];
                UNROLL for (uint c = 0; c < BATCH; c++) {
                    add_dot(sums[c * QUADS + r / 4][r % 4], query, fours[c]);
                }
            }
        }
    }
    UNROLL for (uint i = 0; i < BATCH * QUADS; i++) {
        vec4 sum = team_sum(sums[i], BATCH);
        if (i < QUADS || i / QUADS == member) scores[i % QUADS] = sum;
    }
}

// Turns this thread's scores into weights, and shrinks its sums so far to suit the new maxima.
void weigh(vec4 scores[QUADS], uint position, bool mapped) {
    vec4 own_decay = vec4(0);
    UNROLL for (uint i = 0; i < QUADS; i++) {
        vec4 x = scaled(scores[i]);
        UNROLL for (uint j = 0; j < 4; j++) {
            uvec2 span = seen[4 * i + j];
            if (!mapped || position < span.x || position >= span.y) x[j] = MINUS_INFINITY;
        }
        vec4 top = max(tops[i], workgroup_max(x));
        vec4 decay = power(tops[i], top), weight = power(x, top);
        tops[i] = top;
        totals[i] = totals[i] * decay + weight;
        weights[i * CELLS + THREAD] = weight;
        if (i == own_quad) own_decay = decay;
    }
    UNROLL for (uint j = 0; j < 4; j++) mixed[j] *= own_decay[j];
}

// Past the row's end it repeats the last element, which is not stored.
mat2x4 load_values(Row row) {
    if (WIDE || is_block(VALUE_TYPE)) return load_eight(VALUE_TYPE, row, own_octet);
    mat2x4 x;
    UNROLL for (uint i = 0; i < OCTET; i++) {
        uint e = min(own_octet * OCTET + i, value_width - 1);
        x[i / 4][i % 4] = uintBitsToFloat(plain_bits(VALUE_TYPE, row, e));
    }
    return x;
}

// A masked cell may hold NaN, so a weight of zero skips it.
void mix_values(uint cells) {
    if (own_share >= shares) return;
    for (uint first = own_share; first < cells; first += VALUE_BATCH * shares) {
        uvec4 octets[VALUE_BATCH];
        mat2x4 floats[VALUE_BATCH];
        UNROLL for (uint c = 0; c < VALUE_BATCH; c++) {
            Row row = value_rows[min(first + c * shares, cells - 1)];
            if (HOLDS_OCTETS) {
                octets[c] = quad_at(row, row.offset + 16 * own_octet);
            } else {
                floats[c] = load_values(row);
            }
        }
        UNROLL for (uint c = 0; c < VALUE_BATCH; c++) {
            if (HOLDS_OCTETS) floats[c] = widen(VALUE_TYPE, octets[c]);
            uint cell = first + c * shares;
            vec4 weight = cell < cells ? weights[own_quad * CELLS + cell] : vec4(0);
            UNROLL for (uint j = 0; j < 4; j++) {
                if (weight[j] != 0) mixed[j] += weight[j] * floats[c];
            }
        }
    }
}

// Adds up the shares, for row `j` of each quad.
void store_mixes(uint j, mat2x4 own) {
    UNROLL for (uint i = 0; i < 2; i++) staged[i * THREADS + THREAD] = own[i];
    barrier();
    for (uint at = THREAD; at < 2 * value_octets * QUADS; at += THREADS) {
        uint owner = at / 2, column = at % 2;
        uint e = (value_part * PART_OCTETS + owner % value_octets) * OCTET + 4 * column;
        vec4 sum = vec4(0);
        for (uint s = 0; s < shares; s++) {
            sum += staged[column * THREADS + s * value_octets * QUADS + owner];
        }
        uvec2 query;
        if (!find_query(owner / value_octets * 4 + j, query)) continue;
        UNROLL for (uint i = 0; i < 4; i++) {
            if (e + i < value_width) AT(mixes, uvec4(query, split, e + i)) = sum[i];
        }
    }
    barrier();
}

void store_results() {
    UNROLL for (uint i = 0; i < QUADS; i++) {
        vec4 total = workgroup_sum(totals[i]);
        uvec2 query;
        if (THREAD < 4 && find_query(4 * i + THREAD, query)) {
            store_softmax(query, tops[i][THREAD], total[THREAD]);
        }
    }
    // The sums shift down one place after each store, since a run-time index would spill them.
    KEEP_LOOP for (uint j = 0; j < 4; j++) {
        store_mixes(j, mixed[0]);
        UNROLL for (uint i = 0; i < 3; i++) mixed[i] = mixed[i + 1];
    }
}

void run(uint group) {
    if (!find_split(group)) return;
    value_octets = min(ceil_div(value_width, OCTET) - value_part * PART_OCTETS, PART_OCTETS);
    own_octet = value_part * PART_OCTETS + THREAD % value_octets;
    own_quad = THREAD / value_octets % QUADS;
    shares = THREADS / (value_octets * QUADS), own_share = THREAD / (value_octets * QUADS);
    UNROLL for (uint i = 0; i < QUADS; i++) tops[i] = vec4(LOWEST), totals[i] = vec4(0);
    UNROLL for (uint j = 0; j < 4; j++) mixed[j] = mat2x4(0);

    uint page = page_at(start + THREAD);
    stage_queries();
    for (uint first = start; first < stop; first += CELLS) {
        uint position = first + THREAD, cell = cell_at(position, page);
        page = page_at(position + CELLS);
        key_rows[THREAD] = row_of(keys, cell);
        barrier();
        vec4 scores[QUADS];
        score(scores);
        weigh(scores, position, cell != NONE);
        value_rows[THREAD] = row_of(values, cell);
        barrier();
        mix_values(min(CELLS, stop - first));
    }
    store_results();
}
