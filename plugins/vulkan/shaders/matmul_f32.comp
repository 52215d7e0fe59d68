// The tiled matmul in f32.
#version 460
#include "kernel.glsl"

const uint STEP_STRIPS = 2, STEP_QUADS = 4 * STEP_STRIPS;

#include "tiled.glsl"

shared vec4 staged_a[STEP_QUADS][ROWS], staged_weights[STEP_QUADS][COLUMNS];

void stage(uint line, uint part, uint activations, Row weights, uint n) {
    mat4 x = mat4(0), w = mat4(0);
    if (n + part < tile_strips) {
        x = load_activations(activations, n + part);
        w = load_weights(weights, n + part);
    }
    UNROLL for (uint i = 0; i < 4; i++) {
        staged_a[4 * part + i][line] = x[i];
        staged_weights[4 * part + i][line] = w[i];
    }
}

void multiply() {
    for (uint k = 0; k < STEP_QUADS; k++) {
        mat4 w; // [depth][column]
        UNROLL for (uint j = 0; j < OWN_COLUMNS; j++) w[j] = staged_weights[k][own_column(j)];
        w = transpose(w);
        UNROLL for (uint i = 0; i < OWN_ROWS; i++) {
            vec4 x = staged_a[k][own_row(i)];
            UNROLL for (uint d = 0; d < 4; d++) sums[i] = fma(w[d], vec4(x[d]), sums[i]);
        }
    }
}
