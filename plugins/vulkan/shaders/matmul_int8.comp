// The tiled matmul on integer dot products. Block weights keep their codes, and each 32
// activations are rounded to int8 as they are staged.
#version 460
#include "kernel.glsl"

#extension GL_EXT_integer_dot_product : require

const uint STEP_STRIPS = 4;

#include "tiled.glsl"

const float INT8_MAX = 127;
const float SMALLEST_SCALE = 1.1754944e-38; // Below it the inverse is not finite.

shared uvec4 a_codes[STEP_STRIPS][ROWS], weight_codes[STEP_STRIPS][COLUMNS];
shared vec2 a_factors[STEP_STRIPS][ROWS];         // The scale, and the sum of the rounded values.
shared vec2 weight_factors[STEP_STRIPS][COLUMNS]; // The scale and the offset.

float largest(mat4 x) {
    vec4 tops = max(max(abs(x[0]), abs(x[1])), max(abs(x[2]), abs(x[3])));
    return max(max(tops.x, tops.y), max(tops.z, tops.w));
}

uvec4 quantize(mat4 x, float inverse) {
    uvec4 codes;
    UNROLL for (uint i = 0; i < 4; i++) {
        uvec4 bytes = (uvec4(ivec4(roundEven(x[i] * inverse))) & 0xFF) << uvec4(0, 8, 16, 24);
        codes[i] = bytes.x | bytes.y | bytes.z | bytes.w;
    }
    return codes;
}

int codes_dot(uvec4 x, uvec4 y) {
    int sum = 0;
    UNROLL for (uint i = 0; i < 4; i++) sum += dotPacked4x8EXT(int(x[i]), int(y[i]));
    return sum;
}

void stage(uint line, uint part, uint activations, Row weights, uint n) {
    mat4 x[2] = {mat4(0), mat4(0)};
    Strip w[2] = {Strip(uvec4(0), 0, 0), Strip(uvec4(0), 0, 0)};
    if (n + 2 * part < tile_strips) {
        UNROLL for (uint i = 0; i < 2; i++) {
            x[i] = load_activations(activations, n + 2 * part + i);
            w[i] = unpack(TYPE, weights, n + 2 * part + i);
        }
    }
    float scale = max(largest(x[0]), largest(x[1])) / INT8_MAX;
    UNROLL for (uint i = 0; i < 2; i++) {
        uint k = 2 * part + i;
        uvec4 codes = quantize(x[i], scale < SMALLEST_SCALE ? 0 : 1 / scale);
        a_codes[k][line] = codes;
        a_factors[k][line] = vec2(scale, scale * codes_dot(codes, uvec4(EACH_BYTE)));
        weight_codes[k][line] = w[i].codes;
        weight_factors[k][line] = vec2(w[i].scale, w[i].offset);
    }
}

void multiply() {
    for (uint k = 0; k < STEP_STRIPS; k++) {
        uvec4 w[OWN_COLUMNS];
        vec4 scales, offsets;
        UNROLL for (uint j = 0; j < OWN_COLUMNS; j++) {
            w[j] = weight_codes[k][own_column(j)];
            vec2 factors = weight_factors[k][own_column(j)];
            scales[j] = factors.x, offsets[j] = factors.y;
        }
        UNROLL for (uint i = 0; i < OWN_ROWS; i++) {
            uvec4 x = a_codes[k][own_row(i)];
            vec2 factors = a_factors[k][own_row(i)];
            vec4 dots;
            UNROLL for (uint j = 0; j < OWN_COLUMNS; j++) dots[j] = codes_dot(x, w[j]);
            sums[i] += dots * scales * factors.x;
            if (has_offset(TYPE)) sums[i] += offsets * factors.y;
        }
    }
}
