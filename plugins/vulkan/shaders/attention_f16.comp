// Flash attention on cooperative matrices, for prefill. The workgroup stages CELLS keys and values,
// while the next are on their way to its registers. Each subgroup takes M rows of the tile, whose
// queries and mixes stay in its matrices. Vulkan hides which thread holds which element of those,
// so the softmax goes through shared memory, with a team of threads for each row.
//
// What f16 cannot hold is staged as zeros, so that a masked NaN reaches no one. A row that should
// have seen it is done again in f32.
#version 460
#include "kernel.glsl"

layout(local_size_x_id = 0) in;

#include "subgroups.glsl"

#include "matrices.glsl"

CONSTANT(3) uint KEY_WIDTH = 128;  // The keys' width, padded to a multiple of 16.
CONSTANT(4) uint PART_WIDTH = 128; // The elements of the values that one workgroup mixes.
CONSTANT(5) uint CELLS = 32;       // 16 or 32, so that a uint has a bit for each.
const uint ROWS = 64;

#include "attending.glsl"

layout(binding = 1) readonly buffer QueryQuads {
    vec4 q_quads[];
}; // Its rows are dense and aligned.

const uint KEY_OCTETS = KEY_WIDTH / OCTET, VALUE_OCTETS = PART_WIDTH / OCTET;
const uint STAGERS = THREADS / CELLS; // The threads that load one cell.
const uint OWN_KEYS = (KEY_OCTETS + STAGERS - 1) / STAGERS, KEY_PITCH = OWN_KEYS * STAGERS + 1;
const uint OWN_VALUES = (VALUE_OCTETS + STAGERS - 1) / STAGERS,
           VALUE_PITCH = OWN_VALUES * STAGERS + 1;
// A row's line holds its f32 scores, and then in their place its f16 weights and N copies of its
// decay.
const uint DECAYS = CELLS / OCTET, ROW_PITCH = DECAYS + 5;

const uint TEAM = THREADS / ROWS, OWN_QUADS = CELLS / 4 / TEAM;

shared uvec4 staged_keys[CELLS * KEY_PITCH], staged_values[CELLS * VALUE_PITCH];
shared uvec4 row_lines[ROWS * ROW_PITCH];
shared uint missing_cells[2], spoiled_cells[2]; // Visits alternate, so that one can be cleared.
shared uint mix_places[ROWS]; // The byte at which each row starts in `mixes`, or NONE.

MatrixA queries[KEY_WIDTH / K];
Sums mixed[PART_WIDTH / N];

uint own_row, own_lines; // The second is where the subgroup's rows start in `row_lines`.
float top, total;        // The total is of this thread's own cells.

// Neighbours stage lines that are four apart, and so in the other half of the banks.
uint staged_line() {
    uint i = THREAD / STAGERS;
    return i / 8 * 8 + i % 2 * 4 + i / 2 % 4;
}
uint staged_octet(uint i) { return THREAD % STAGERS + i * STAGERS; }

// Past the end it repeats the last, since a branch would make each load wait for the one before.
// Such keys meet the queries' zeros, and such values are not stored.
uvec4 load_octet(const uint type, Row row, uint n, uint width) {
    n = min(n, width / OCTET - 1);
    if (type == OD_f16) return quad_at(row, row.offset + 16 * n);
    mat2x4 x = load_eight(type, row, n);
    return to_octet(x[0], x[1]);
}

mat2x4 query_eight(uvec2 query, uint n) {
    uint at = byte_at(q, uvec3(query, 0)) / 16 + 2 * n;
    return mat2x4(q_quads[at], q_quads[at + 1]);
}

// Each row's team passes its query through the row's line, a strip at a time. Says if it is
// spoiled.
bool load_queries(uvec2 query) {
    const uint OWN = STRIP / OCTET / TEAM; // This thread's octets of a strip.
    uvec4 octets[KEY_OCTETS / TEAM];
    uint spoiled = 0;
    FOR_EACH (i, KEY_OCTETS / TEAM) {
        uint n = i * TEAM + THREAD % TEAM;
        mat2x4 x = query_eight(query, min(n, key_width / OCTET - 1));
        octets[i] = mix(uvec4(0), to_octet(x[0], x[1]), bvec4(n * OCTET < key_width));
        spoiled |= spoiled_bits(octets[i]);
    }
    FOR_EACH (n, KEY_WIDTH / STRIP) {
        UNROLL for (uint i = 0; i < OWN; i++) {
            row_lines[own_row * ROW_PITCH + i * TEAM + THREAD % TEAM] = octets[n * OWN + i];
        }
        subgroupBarrier();
        UNROLL for (uint k = 0; k < STRIP; k += K) {
            uint at = own_lines + k / OCTET;
            coopMatLoad(queries[(n * STRIP + k) / K], row_lines, at, ROW_PITCH, ROW_MAJOR);
        }
        subgroupBarrier();
    }
    return team_max(float(spoiled != 0), TEAM) != 0;
}

uvec4 next_keys[OWN_KEYS], next_values[OWN_VALUES];
uint next_cell, next_page;

void fetch(uint first) {
    next_cell = cell_at(first + staged_line(), next_page);
    next_page = page_at(first + CELLS + staged_line());
    Row key = row_of(keys, next_cell), value = row_of(values, next_cell);
    FOR_EACH (i, OWN_KEYS) {
        next_keys[i] = load_octet(KEY_TYPE, key, staged_octet(i), key_width);
    }
    FOR_EACH (i, OWN_VALUES) {
        uint n = value_part * VALUE_OCTETS + staged_octet(i);
        next_values[i] = load_octet(VALUE_TYPE, value, n, value_width);
    }
}

// Only the values need be cleared: a spoiled key gives scores that the mask or f32 replaces.
void stage(uint parity) {
    uint line = staged_line(), spoiled = 0;
    FOR_EACH (i, OWN_KEYS) {
        spoiled |= spoiled_bits(next_keys[i]);
        staged_keys[line * KEY_PITCH + staged_octet(i)] = next_keys[i];
    }
    FOR_EACH (i, OWN_VALUES) {
        uint bad = spoiled_bits(next_values[i]);
        spoiled |= bad;
        uvec4 cleared = mix(next_values[i], uvec4(0), bvec4(bad != 0));
        staged_values[line * VALUE_PITCH + staged_octet(i)] = cleared;
    }
    if (spoiled != 0) atomicOr(spoiled_cells[parity], 1u << line);
    if (next_cell == NONE && staged_octet(0) == 0) atomicOr(missing_cells[parity], 1u << line);
}

// A bit for each position of the visit at `first` that comes before `end`.
uint cells_before(uint end, uint first) {
    return bitfieldInsert(0u, ~0u, 0, int(clamp(end, first, first + CELLS) - first));
}

void score() {
    FOR_EACH (n, CELLS / N) {
        uint j = n * N;
        Sums scores = Sums(0);
        FOR_EACH (k, KEY_WIDTH / K) {
            MatrixB some;
            coopMatLoad(some, staged_keys, j * KEY_PITCH + k * K / OCTET, KEY_PITCH, COLUMN_MAJOR);
            scores = coopMatMulAdd(queries[k], some, scores);
        }
        coopMatStore(scores, row_lines, own_lines + j / 4, ROW_PITCH, ROW_MAJOR);
    }
}

// `visible` has a bit for each cell that this thread's row sees.
void load_scores(uint visible, out vec4 x[OWN_QUADS]) {
    uint first_quad = THREAD % TEAM * OWN_QUADS;
    FOR_EACH (i, OWN_QUADS) {
        uvec4 bits = uvec4(visible >> 4 * first_quad) & uvec4(1, 2, 4, 8) << 4 * i;
        vec4 scores = scaled(uintBitsToFloat(row_lines[own_row * ROW_PITCH + first_quad + i]));
        x[i] = mix(scores, vec4(MINUS_INFINITY), equal(bits, uvec4(0)));
    }
}

void weigh(vec4 x[OWN_QUADS]) {
    uint line = own_row * ROW_PITCH, first_quad = THREAD % TEAM * OWN_QUADS;
    vec4 tops = vec4(top);
    UNROLL for (uint i = 0; i < OWN_QUADS; i++) tops = max(tops, x[i]);
    float new_top = team_max(max(max(tops.x, tops.y), max(tops.z, tops.w)), TEAM);
    float decay = power(top, new_top);
    top = new_top;

    vec4 sums = vec4(0);
    UNROLL for (uint i = 0; i < OWN_QUADS; i += 2) {
        vec4 low = power(x[i], vec4(top)), high = power(x[i + 1], vec4(top));
        sums += low + high;
        row_lines[line + (first_quad + i) / 2] = to_octet(low, high);
    }
    total = total * decay + (sums.x + sums.y + sums.z + sums.w);
    UNROLL for (uint i = 0; i < N / 4; i += TEAM) {
        row_lines[line + DECAYS + i + THREAD % TEAM] = uvec4(floatBitsToUint(decay));
    }
}

void mix_values() {
    Sums decays;
    coopMatLoad(decays, row_lines, own_lines + DECAYS, ROW_PITCH, ROW_MAJOR);
    FOR_EACH (j, PART_WIDTH / N) mixed[j] = mixed[j] * decays;
    FOR_EACH (n, CELLS / K) {
        uint k = n * K;
        MatrixA weights;
        coopMatLoad(weights, row_lines, own_lines + k / OCTET, ROW_PITCH, ROW_MAJOR);
        FOR_EACH (j, PART_WIDTH / N) {
            MatrixB some;
            coopMatLoad(some, staged_values, k * VALUE_PITCH + j * N / OCTET, VALUE_PITCH,
                        ROW_MAJOR);
            mixed[j] = coopMatMulAdd(weights, some, mixed[j]);
        }
    }
}

// The sums shift down one place after each store, since a run-time index would spill them.
void store_mixes() {
    KEEP_LOOP for (uint j = 0; j < PART_WIDTH; j += N) {
        coopMatStore(mixed[0], row_lines, own_lines, ROW_PITCH, ROW_MAJOR);
        FOR_EACH (i, PART_WIDTH / N - 1) mixed[i] = mixed[i + 1];
        subgroupBarrier();
        KEEP_LOOP for (uint at = LANE; at < M * N; at += SUBGROUP_SIZE) {
            uint r = SUBGROUP * M + at / N, e = value_part * PART_WIDTH + j + at % N;
            if (mix_places[r] == NONE || e >= value_width) continue;
            uint bits = row_lines[r * ROW_PITCH + at % N / 4][at % 4];
            mixes_data[mix_places[r] / 4 + e] = uintBitsToFloat(bits);
        }
        subgroupBarrier();
    }
}

// The slow path: one row's whole split, eight elements at a time.
void attend_in_f32(uvec2 query, uvec2 span) {
    uint end = min((value_part + 1) * VALUE_OCTETS, value_width / OCTET);
    KEEP_LOOP for (uint n = value_part * VALUE_OCTETS + THREAD % TEAM; n < end; n += TEAM) {
        mat2x4 sums = mat2x4(0);
        top = LOWEST, total = 0;
        KEEP_LOOP for (uint position = span.x; position < span.y; position++) {
            uint cell = cell_at(position, page_at(position));
            if (cell == NONE) continue;
            Row key = row_of(keys, cell);
            float x = 0;
            KEEP_LOOP for (uint d = 0; d < key_width / OCTET; d++) {
                mat2x4 terms = matrixCompMult(load_eight(KEY_TYPE, key, d), query_eight(query, d));
                x += dot(terms[0] + terms[1], vec4(1));
            }
            x = scaled(vec4(x)).x;
            float new_top = max(top, x), decay = power(top, new_top), weight = power(x, new_top);
            top = new_top, total = total * decay + weight;
            sums = sums * decay + weight * load_eight(VALUE_TYPE, row_of(values, cell), n);
        }
        UNROLL for (uint i = 0; i < OCTET; i++) {
            AT(mixes, uvec4(query, split, n * OCTET + i)) = sums[i / 4][i % 4];
        }
    }
}

void run(uint group) {
    if (!find_split(group)) return;
    own_row = THREAD / TEAM, own_lines = SUBGROUP * M * ROW_PITCH;
    top = LOWEST, total = 0;
    FOR_EACH (j, PART_WIDTH / N) mixed[j] = Sums(0);
    next_page = page_at(start + staged_line());
    uvec2 query, span = seen_by(own_row);
    bool real = find_query(own_row, query), leads = THREAD % TEAM == 0;
    bool spoiled = load_queries(real ? query : uvec2(0));
    if (THREAD == 0) missing_cells[0] = spoiled_cells[0] = 0;
    barrier();

    fetch(start);
    for (uint first = start, parity = 0; first < stop; first += CELLS, parity ^= 1) {
        stage(parity);
        barrier();
        if (THREAD == 0) missing_cells[parity ^ 1] = spoiled_cells[parity ^ 1] = 0;
        fetch(first + CELLS); // Even past the end: after a branch the compiler waits for the loads.
        uint visible =
            cells_before(span.y, first) & ~cells_before(span.x, first) & ~missing_cells[parity];
        spoiled = spoiled || (visible & spoiled_cells[parity]) != 0;
        // lavapipe takes a subgroup's barrier for the workgroup's, so none may be skipped.
        bool busy = team_max(float(visible != 0), SUBGROUP_SIZE) != 0;
        if (busy) score();
        subgroupBarrier();
        vec4 scores[OWN_QUADS];
        if (busy) load_scores(visible & ~spoiled_cells[parity], scores);
        subgroupBarrier();
        if (busy) weigh(scores);
        subgroupBarrier();
        if (busy) mix_values();
        barrier();
    }

    if (leads)
        mix_places[own_row] = real && !spoiled ? byte_at(mixes, uvec4(query, split, 0)) : NONE;
    total = team_sum(total, TEAM);
    store_mixes();
    if (real && spoiled) attend_in_f32(query, span);
    if (real && leads) store_softmax(query, top, total);
}
