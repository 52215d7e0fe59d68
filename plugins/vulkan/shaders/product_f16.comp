// The tiled product on cooperative matrices, with f16 operands and f32 sums. Each of four full
// subgroups takes a quarter of the tile.
#version 460
#include "kernel.glsl"

#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require

layout(local_size_x_id = 0) in;

const uint ROWS = 64, COLUMNS = 64, QUARTER = 32, STEP_STRIPS = 2;

#include "product.glsl"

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
shared float finished[ROWS * COLUMNS];

// A value past f16's range must spoil its sums, though a driver's cast may saturate.
void stage(uint line, uint part, mat4 values) {
    UNROLL for (uint i = 0; i < STRIP; i++) {
        float value = values[i / 4][i % 4];
        staged[line * PITCH + part * STRIP + i] =
            float16_t(abs(value) > F16_MAX ? MINUS_INFINITY : value);
    }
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
    uint top = gl_SubgroupID / 2 * QUARTER, left = gl_SubgroupID % 2 * QUARTER;
    Sums sums[DOWN * ACROSS];
    UNROLL for (uint i = 0; i < DOWN * ACROSS; i++) sums[i] = Sums(0);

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

    UNROLL for (uint i = 0; i < DOWN * ACROSS; i++) {
        coopMatStore(sums[i], finished, (top + i / ACROSS * M) * COLUMNS + left + i % ACROSS * N,
                     COLUMNS, gl_CooperativeMatrixLayoutRowMajor);
    }
    barrier();
    for (uint at = THREAD; at < ROWS * COLUMNS; at += THREADS) {
        uint i = at / COLUMNS, j = at % COLUMNS;
        float sum = finished[at];
        if ((floatBitsToUint(sum) & F32_INFINITY) == F32_INFINITY) sum = sum_in_f32(i, j);
        store(i, j, sum);
    }
}
