// The tiled matmul on cooperative matrices, with f16 operands and f32 sums. Each of four full
// subgroups takes a quarter of the tile.
#version 460
#include "kernel.glsl"

#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require

layout(local_size_x_id = 0) in;

#include "subgroups.glsl"

const uint ROWS = 64, COLUMNS = 64, SUBGROUPS = 4, QUARTER = 32, STEP_STRIPS = 2;

#include "matmul.glsl"

// The device multiplies [M, K] by [K, N].
CONSTANT(4) uint M = 16;
CONSTANT(5) uint N = 16;
CONSTANT(6) uint K = 16;
const uint DOWN = QUARTER / M, ACROSS = QUARTER / N;

#define Activations coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Weights coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>

const float F16_MAX = 65504;
const uint PITCH = STEP_STRIPS * STRIP + 8; // The padding spreads lines over the banks.

shared float16_t staged[(ROWS + COLUMNS) * PITCH]; // The rows, and then the columns.
shared uint spoiled[ROWS + COLUMNS];               // Whether a line has a value past f16's range.
shared float finished[SUBGROUPS * M * N];

void stage(uint line, uint part, mat4 values) {
    bool fits = true;
    UNROLL for (uint i = 0; i < STRIP; i++) {
        float value = values[i / 4][i % 4];
        fits = fits && abs(value) <= F16_MAX;
        staged[line * PITCH + part * STRIP + i] = float16_t(value);
    }
    if (!fits) atomicOr(spoiled[line], 1);
}

float sum_in_f32(uint i, uint j) {
    float sum = 0;
    for (uint n = 0; n < tile_strips; n++) {
        sum += strip_dot(load_activations(activations_of(i), n), load_weights(weights_of(j), n));
    }
    return sum;
}

void run(uint group) {
    if (!find_tile(group)) return;
    uint top = SUBGROUP / 2 * QUARTER, left = SUBGROUP % 2 * QUARTER;
    Sums sums[DOWN * ACROSS];
    UNROLL for (uint i = 0; i < DOWN * ACROSS; i++) sums[i] = Sums(0);
    for (uint line = THREAD; line < ROWS + COLUMNS; line += THREADS) spoiled[line] = 0;
    barrier();

    for (uint n = 0; n < tile_strips; n += STEP_STRIPS) {
        for (uint job = THREAD; job < ROWS * STEP_STRIPS; job += THREADS) {
            uint line = job / STEP_STRIPS, part = job % STEP_STRIPS;
            bool within = n + part < tile_strips;
            stage(line, part, within ? load_activations(activations_of(line), n + part) : mat4(0));
            stage(ROWS + line, part, within ? load_weights(weights_of(line), n + part) : mat4(0));
        }
        barrier();
        for (uint k = 0; k < STEP_STRIPS * STRIP; k += K) {
            UNROLL for (uint j = 0; j < ACROSS; j++) {
                Weights w;
                coopMatLoad(w, staged, (ROWS + left + j * N) * PITCH + k, PITCH,
                            gl_CooperativeMatrixLayoutColumnMajor);
                UNROLL for (uint i = 0; i < DOWN; i++) {
                    Activations x;
                    coopMatLoad(x, staged, (top + i * M) * PITCH + k, PITCH,
                                gl_CooperativeMatrixLayoutRowMajor);
                    sums[i * ACROSS + j] = coopMatMulAdd(x, w, sums[i * ACROSS + j]);
                }
            }
        }
        barrier();
    }

    // The sums shift down one place after each store, since a run-time index would spill them.
    uint own = SUBGROUP * M * N;
    KEEP_LOOP for (uint n = 0; n < DOWN * ACROSS; n++) {
        coopMatStore(sums[0], finished, own, N, gl_CooperativeMatrixLayoutRowMajor);
        UNROLL for (uint k = 1; k < DOWN * ACROSS; k++) sums[k - 1] = sums[k];
        barrier();
        KEEP_LOOP for (uint at = LANE; at < M * N; at += SUBGROUP_SIZE) {
            uint i = top + n / ACROSS * M + at / N, j = left + n % ACROSS * N + at % N;
            bool again = (spoiled[i] | spoiled[ROWS + j]) != 0 && within_result(i, j);
            store(i, j, again ? sum_in_f32(i, j) : finished[own + at]);
        }
        barrier();
    }
}
