// The matmul of few rows on integer dot products, for block weights and int8 activations. In each
// turn a thread takes a share of each column: four strips of a block, or both if it has just two.
#version 460
#include "kernel.glsl"

#extension GL_EXT_integer_dot_product : require

#define ACTIVATIONS Tensor int8_codes, int8_factors
#include "matvec.glsl"

CONSTANT(6) uint SHARE_STRIPS = 4;
CONSTANT(7) uint OTHER_SHARE_STRIPS = 4;

#include "activations.glsl"

// Whether a byte holds codes of strips 0, 2, 4 and 6. A share is then those, and else is a run.
bool has_spread_shares(const uint type) {
    return type == OD_q2_k || type == OD_q3_k || type == OD_q6_k || type == OD_tq2_0;
}

// The dot product of the codes, less the zero point's part. That is exact, so nothing cancels.
int centred_dot(const uint type, Strip w, Int8Strip x) {
    int sum = -int(zero_point(type)) * x.sum;
    UNROLL for (uint i = 0; i < 4; i++) sum += dotPacked4x8EXT(int(w.codes[i]), int(x.codes[i]));
    return sum;
}

float scaled(const uint type, Strip w, int product, int sum) {
    return has_offset(type) ? w.scale * product + w.offset * sum : w.scale * product;
}

float add_pair(const uint type, float sum, Strip w[2], Int8Strip x[2]) {
    int first = centred_dot(type, w[0], x[0]), second = centred_dot(type, w[1], x[1]);
    if (has_scale_per_32(type) && !has_spread_shares(type)) {
        return sum + x[0].scale * scaled(type, w[0], first + second, x[0].sum + x[1].sum);
    }
    return sum + x[0].scale * scaled(type, w[0], first, x[0].sum) +
           x[1].scale * scaled(type, w[1], second, x[1].sum);
}

void accumulate(const bool other, Row weights[COLUMNS], uint lane) {
    const uint type = other ? OTHER_TYPE : TYPE, strips = other ? OTHER_SHARE_STRIPS : SHARE_STRIPS;
    const bool spread = has_spread_shares(type);
    uvec2 activations[ROWS];
    UNROLL for (uint i = 0; i < ROWS; i++) activations[i] = int8_row(row_index(i));

    for (uint share = lane, shares = depth / (STRIP * strips); share < shares; share += LANES) {
        uint first = spread ? share / 2 * 8 + share % 2 : share * strips;
        uvec4 s = digits_of(first);
        UNROLL for (uint pair = 0; pair < strips / 2; pair++) {
            Strip w[COLUMNS][2];
            UNROLL for (uint k = 0; k < 2; k++) {
                uvec4 digits = spread ? uvec4(s.x, k, pair, s.w) : uvec4(k, pair, s.zw);
                UNROLL for (uint j = 0; j < COLUMNS; j++) {
                    w[j][k] = unpack_uncentred(type, weights[j], first, digits);
                }
            }
            UNROLL for (uint i = 0; i < ROWS; i++) {
                uint apart = spread ? 2 : 1, n = first + 2 * pair * apart;
                Int8Strip x[2] = {load_int8(activations[i], n),
                                  load_int8(activations[i], n + apart)};
                UNROLL for (uint j = 0; j < COLUMNS; j++) {
                    sums[i][j] = add_pair(type, sums[i][j], w[j], x);
                }
            }
        }
    }
}
