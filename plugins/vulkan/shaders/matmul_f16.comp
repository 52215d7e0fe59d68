// The tiled matmul on cooperative matrices, with f16 operands and f32 sums. The subgroups lie in a
// grid over the tile. While they multiply one step of the depth, the next is on its way to the
// registers. A row or a column that f16 cannot hold is summed again in f32.
#version 460
#include "kernel.glsl"

layout(local_size_x_id = 0) in;

#include "subgroups.glsl"

#include "matrices.glsl"

#define ACTIVATIONS Tensor a, octets, spoiled_rows // The last two are from to_f16.
#include "matmul.glsl"

#include "f32_terms.glsl"

INPUT(6, uvec4, octets);
INPUT(8, uint, spoiled_rows);

CONSTANT(5) uint SUBGROUPS_ACROSS = 2;
const uint SUBGROUPS_DOWN = THREADS / SUBGROUP_SIZE / SUBGROUPS_ACROSS;
const uint DOWN = TILE / SUBGROUPS_DOWN / M, ACROSS = TILE / SUBGROUPS_ACROSS / N; // Its matrices.
const uint PITCH = STEP_STRIPS * STRIP / OCTET + 1;

shared uvec4 staged[2 * TILE * PITCH]; // The rows, and then the columns.
shared uint spoiled[2 * TILE];

Sums sums[DOWN * ACROSS];
uint top, left; // The subgroup's corner of the tile.

// One strip of each operand. Block weights stay as codes until they are staged.
struct Terms {
    uvec4 activations[2], f16_weights[2];
    Strip block_weights;
};

Terms fetch(uint activations, Row weights, uint n) {
    Terms terms;
    n = min(n, tile_strips - 1); // A branch would keep the loads from overlapping the arithmetic.
    UNROLL for (uint i = 0; i < 2; i++) terms.activations[i] = octets_data[activations + 2 * n + i];
    if (is_block(TYPE)) {
        terms.block_weights = unpack(TYPE, weights, n);
    } else if (TYPE == OD_f16 && WIDE) {
        UNROLL for (uint i = 0; i < 2; i++) {
            terms.f16_weights[i] = quad_at(weights, weights.offset + 32 * n + 16 * i);
        }
    } else {
        mat4 x = load_weights(weights, n);
        terms.f16_weights = uvec4[](to_octet(x[0], x[1]), to_octet(x[2], x[3]));
    }
    return terms;
}

// Gives the `spoiled_bits` of the weights. Terms that are past the depth are staged as zeros.
uint stage(uint at, Terms terms, bool real) {
    const float F16_MAX = 65504, LARGEST_CODE = 128;
    Strip strip = terms.block_weights;
    float most = abs(strip.scale) * LARGEST_CODE + abs(strip.offset);
    uint bad = is_block(TYPE) ? uint(!(most < F16_MAX)) : 0;
    UNROLL for (uint i = 0; i < 2; i++) {
        uvec4 weights = terms.f16_weights[i];
        if (is_block(TYPE)) {
            weights = to_octet(dequantize(TYPE, strip, 2 * i), dequantize(TYPE, strip, 2 * i + 1));
        } else if (TYPE != OD_f16) {
            bad |= spoiled_bits(weights);
        }
        staged[at + i] = real ? terms.activations[i] : uvec4(0);
        staged[TILE * PITCH + at + i] = real ? weights : uvec4(0);
    }
    return bad;
}

void multiply() {
    FOR_EACH (k, STEP_STRIPS * STRIP / K) {
        MatrixB weights[ACROSS];
        FOR_EACH (j, ACROSS) {
            uint at = (TILE + left + j * N) * PITCH + k * K / OCTET;
            coopMatLoad(weights[j], staged, at, PITCH, COLUMN_MAJOR);
        }
        FOR_EACH (i, DOWN) {
            MatrixA x;
            coopMatLoad(x, staged, (top + i * M) * PITCH + k * K / OCTET, PITCH, ROW_MAJOR);
            FOR_EACH (j, ACROSS) {
                sums[i * ACROSS + j] = coopMatMulAdd(x, weights[j], sums[i * ACROSS + j]);
            }
        }
    }
}

float sum_in_f32(uint i, uint j) {
    uint activations = activations_of(i);
    Row weights = weights_of(j);
    float sum = 0;
    for (uint n = 0; n < tile_strips && !isnan(sum); n++) {
        sum += strip_dot(load_activations(activations, n), load_weights(weights, n));
    }
    return sum;
}

// Each matrix passes through `staged`, since Vulkan hides which thread holds which element. The
// sums shift down one place after each, since a run-time index would spill them.
void store_sums() {
    uint own = SUBGROUP * M * N / 4;
    KEEP_LOOP for (uint n = 0; n < DOWN * ACROSS; n++) {
        coopMatStore(sums[0], staged, own, N / 4, ROW_MAJOR);
        FOR_EACH (i, DOWN * ACROSS - 1) sums[i] = sums[i + 1];
        subgroupBarrier();
        KEEP_LOOP for (uint at = LANE; at < M * N; at += SUBGROUP_SIZE) {
            uint i = top + n / ACROSS * M + at / N, j = left + n % ACROSS * N + at % N;
            bool again = (spoiled[i] | spoiled[TILE + j]) != 0 && within_result(i, j);
            store(i, j, again ? sum_in_f32(i, j) : uintBitsToFloat(staged[own + at / 4][at % 4]));
        }
        subgroupBarrier();
    }
}

void run(uint group) {
    if (!find_tile(group)) return;
    top = SUBGROUP / SUBGROUPS_ACROSS * DOWN * M, left = SUBGROUP % SUBGROUPS_ACROSS * ACROSS * N;
    FOR_EACH (i, DOWN * ACROSS) sums[i] = Sums(0);

    // The middle bits of a line's number change places, so that eight neighbours store to all
    // banks.
    uint line = THREAD / STAGERS, part = THREAD % STAGERS;
    line = line & ~6u | (line & 2) << 1 | (line & 4) >> 1;
    uvec4 row = uvec4(row_at(line), 0);
    uint activations = byte_at(octets, row) / 16;
    Row weights = weights_of(line);
    if (part == 0) spoiled[line] = AT(spoiled_rows, row), spoiled[TILE + line] = 0;
    barrier();

    Terms next[OWN_STRIPS];
    uint bad = 0;
    if (tile_strips > 0) {
        FOR_EACH (i, OWN_STRIPS) next[i] = fetch(activations, weights, part + i * STAGERS);
    }
    for (uint n = 0; n < tile_strips; n += STEP_STRIPS) {
        FOR_EACH (i, OWN_STRIPS) {
            uint strip = part + i * STAGERS;
            bad |= stage(line * PITCH + 2 * strip, next[i], n + strip < tile_strips);
        }
        barrier();
        FOR_EACH (i, OWN_STRIPS) {
            next[i] = fetch(activations, weights, n + STEP_STRIPS + part + i * STAGERS);
        }
        multiply();
        barrier();
    }
    if (bad != 0) atomicOr(spoiled[TILE + line], 1);
    barrier();
    store_sums();
}
