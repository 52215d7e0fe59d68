// The tiled matmul in f32.
#version 460
#include "kernel.glsl"

#define ACTIVATIONS Tensor a
#include "tiled.glsl"

#include "f32_terms.glsl"

const uint STEP_QUADS = 4 * STEP_STRIPS;
const uint PITCH = TILE + 1; // The padding puts the stagers of one line in different banks.

shared vec4 staged_a[STEP_QUADS * PITCH], staged_weights[STEP_QUADS * PITCH];

void stage(uint line, uvec3 row, Row weights, uint k, uint n) {
    mat4 x = mat4(0), w = mat4(0);
    if (n < tile_strips) {
        x = load_activations(byte_at(a, uvec4(row, 0)), n);
        w = load_weights(weights, n);
    }
    UNROLL for (uint i = 0; i < 4; i++) {
        staged_a[(4 * k + i) * PITCH + line] = x[i];
        staged_weights[(4 * k + i) * PITCH + line] = w[i];
    }
}

void multiply() {
    for (uint k = 0; k < STEP_QUADS; k++) {
        mat4 w; // [depth][column]
        UNROLL for (uint j = 0; j < OWN_COLUMNS; j++) w[j] =
            staged_weights[k * PITCH + own_column(j)];
        w = transpose(w);
        UNROLL for (uint i = 0; i < OWN_ROWS; i++) {
            precise vec4 x = staged_a[k * PITCH + own_row(i)], sum = sums[i];
            UNROLL for (uint d = 0; d < 4; d++) sum = fma(w[d], vec4(x[d]), sum);
            sums[i] = sum;
        }
    }
}
