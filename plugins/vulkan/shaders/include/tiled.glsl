// A tiled matmul in which each thread keeps its own sums, for OWN_ROWS rows by four columns.
layout(local_size_x_id = 0) in;

#include "matmul.glsl"

// A thread's rows and columns are spread out, so that neighbours read and write neighbours.
const uint OWN_COLUMNS = 4, ACROSS = TILE / OWN_COLUMNS;
const uint DOWN = THREADS / ACROSS, OWN_ROWS = TILE / DOWN;
uint own_row(uint i) { return THREAD / ACROSS + i * DOWN; }
uint own_column(uint j) { return THREAD % ACROSS + j * ACROSS; }

vec4 sums[OWN_ROWS];

// Stages the depth's strip `n` of one row and one column, as strip `k` of the step.
void stage(uint line, uvec3 row, Row weights, uint k, uint n);
void multiply();

void run(uint group) {
    if (!find_tile(group)) return;
    uint line = THREAD / STAGERS;
    uvec3 row = row_at(line);
    Row weights = weights_of(line);
    UNROLL for (uint i = 0; i < OWN_ROWS; i++) sums[i] = vec4(0);
    for (uint n = 0; n < tile_strips; n += STEP_STRIPS) {
        FOR_EACH (i, OWN_STRIPS) {
            uint k = THREAD % STAGERS + i * STAGERS;
            stage(line, row, weights, k, n + k);
        }
        barrier();
        multiply();
        barrier();
    }
    barrier();
    // The sums shift down one place after each store, since a run-time index would spill them.
    KEEP_LOOP for (uint i = 0; i < OWN_ROWS; i++) {
        UNROLL for (uint j = 0; j < OWN_COLUMNS; j++) store(own_row(i), own_column(j), sums[0][j]);
        UNROLL for (uint k = 1; k < OWN_ROWS; k++) sums[k - 1] = sums[k];
    }
}
