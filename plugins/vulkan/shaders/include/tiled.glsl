// A matmul of many rows, as in prefill. Step by step along the depth, the workgroup stages both
// operands in shared memory, and each thread adds to its own 8 by 4 sums.
layout(local_size_x = 128) in;

const uint ROWS = 64, COLUMNS = 64, OWN_ROWS = 8, OWN_COLUMNS = 4;

#include "matmul.glsl"

// A thread's rows and columns are spread out, so that neighbours read and write neighbours.
const uint ACROSS = COLUMNS / OWN_COLUMNS, DOWN = ROWS / OWN_ROWS;
uint own_row(uint i) { return THREAD / ACROSS + i * DOWN; }
uint own_column(uint j) { return THREAD % ACROSS + j * ACROSS; }

vec4 sums[OWN_ROWS];

// Two threads stage each row and column. This one takes `part`, 0 or 1, of the step at strip `n`.
void stage(uint line, uint part, uint activations, Row weights, uint n);
void multiply();

void run(uint group) {
    if (!find_tile(group)) return;
    uint line = THREAD / 2, activations = activations_of(line);
    Row weights = weights_of(line);
    UNROLL for (uint i = 0; i < OWN_ROWS; i++) sums[i] = vec4(0);
    for (uint n = 0; n < tile_strips; n += STEP_STRIPS) {
        stage(line, THREAD % 2, activations, weights, n);
        barrier();
        multiply();
        barrier();
    }
    // The sums shift down one place after each store, since a run-time index would spill them.
    KEEP_LOOP for (uint i = 0; i < OWN_ROWS; i++) {
        UNROLL for (uint j = 0; j < OWN_COLUMNS; j++) store(own_row(i), own_column(j), sums[0][j]);
        UNROLL for (uint k = 1; k < OWN_ROWS; k++) sums[k - 1] = sums[k];
    }
}
