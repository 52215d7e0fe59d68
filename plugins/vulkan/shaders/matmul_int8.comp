// The tiled matmul on integer dot products, for block weights and int8 activations.
#version 460
#include "kernel.glsl"

#extension GL_EXT_integer_dot_product : require

#define ACTIVATIONS Tensor int8_codes, int8_factors
#include "tiled.glsl"

#include "activations.glsl"

// The padding puts the stagers of one line in different banks.
const uint PITCH = TILE + 8 / STAGERS, STAGED = STEP_STRIPS * PITCH;

shared uvec4 a_codes[STAGED], weight_codes[STAGED];
shared vec2 a_factors[STAGED];      // The scale, and the sum of the codes.
shared vec2 weight_factors[STAGED]; // The scale and the offset.

int codes_dot(uvec4 x, uvec4 y, int sum) {
    UNROLL for (uint i = 0; i < 4; i++) sum += dotPacked4x8EXT(int(x[i]), int(y[i]));
    return sum;
}

void stage(uint line, uvec3 row, Row weights, uint k, uint n) {
    bool real = n < tile_strips;
    n = min(n, tile_strips - 1); // A branch would make each strip's loads wait for the last.
    Int8Strip x = load_int8(int8_row(row), n);
    Strip w = unpack(TYPE, weights, n);
    uint at = k * PITCH + line;
    a_codes[at] = x.codes, weight_codes[at] = w.codes;
    a_factors[at] = real ? vec2(x.scale, x.sum) : vec2(0);
    weight_factors[at] = real ? vec2(w.scale, w.offset) : vec2(0);
}

// Takes two strips at a time, as they share the activations' scale, and often the weights'.
void multiply() {
    KEEP_LOOP for (uint first = 0; first < STAGED; first += 2 * PITCH) {
        uvec4 w[2][OWN_COLUMNS];
        vec4 scales[2], offsets[2];
        UNROLL for (uint s = 0; s < 2; s++) {
            UNROLL for (uint j = 0; j < OWN_COLUMNS; j++) {
                uint at = first + s * PITCH + own_column(j);
                w[s][j] = weight_codes[at];
                scales[s][j] = weight_factors[at].x, offsets[s][j] = weight_factors[at].y;
            }
        }
        FOR_EACH (i, OWN_ROWS) {
            uint at = first + own_row(i);
            uvec4 x[2] = {a_codes[at], a_codes[at + PITCH]};
            vec2 totals = vec2(a_factors[at].y, a_factors[at + PITCH].y);
            ivec4 low, high;
            UNROLL for (uint j = 0; j < OWN_COLUMNS; j++) {
                low[j] = codes_dot(x[0], w[0][j], 0);
                high[j] = codes_dot(x[1], w[1][j], has_scale_per_32(TYPE) ? low[j] : 0);
            }
            // With `precise`, the compiler fuses the same operations for each size of tile.
            precise vec4 terms;
            if (has_scale_per_32(TYPE)) {
                terms = scales[0] * vec4(high);
                if (has_offset(TYPE)) terms = fma(offsets[0], vec4(totals.x + totals.y), terms);
            } else {
                terms = fma(scales[0], vec4(low), scales[1] * vec4(high));
                if (has_offset(TYPE)) {
                    terms = fma(offsets[0], totals.xxxx, fma(offsets[1], totals.yyyy, terms));
                }
            }
            precise vec4 sum = fma(terms, a_factors[at].xxxx, sums[i]);
            sums[i] = sum;
        }
    }
}
