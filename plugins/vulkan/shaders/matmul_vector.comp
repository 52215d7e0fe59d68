// A matmul of few rows, as in decoding. The threads share out the depth, so that they read each
// row of weights together, and then add up their sums.
#version 460
#include "kernel.glsl"

layout(local_size_x = 64) in;

#include "subgroups.glsl"

CONSTANT(4) uint ROWS = 1;
const uint COLUMNS = 4;

#include "matmul.glsl"

void run(uint group) {
    find_tile(group);
    vec4 sums[ROWS];
    UNROLL for (uint i = 0; i < ROWS; i++) sums[i] = vec4(0);

    for (uint n = THREAD; n < tile_strips; n += THREADS) {
        mat4 activations[ROWS];
        UNROLL for (uint i = 0; i < ROWS; i++) {
            activations[i] = load_activations(activations_of(i), n);
        }
        UNROLL for (uint j = 0; j < COLUMNS; j++) {
            mat4 weights = load_weights(weights_of(j), n);
            UNROLL for (uint i = 0; i < ROWS; i++) sums[i][j] += strip_dot(activations[i], weights);
        }
    }

    UNROLL for (uint i = 0; i < ROWS; i++) {
        vec4 sum = workgroup_sum(sums[i]);
        if (THREAD < COLUMNS) store(i, THREAD, sum[THREAD]);
    }
}
