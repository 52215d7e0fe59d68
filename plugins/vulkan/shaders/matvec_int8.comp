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

// Whether a byte holds bits of strips 0, 2, 4 and 6. A share is then those, and else is a run.
bool has_spread_shares(const uint type) {
    return type == OD_q2_k || type == OD_q3_k || type == OD_q5_k || type == OD_q6_k ||
           type == OD_tq2_0;
}

// Adds the terms of `count` strips, 1 or 2, over which neither operand's scale changes. The zero
// point's part is taken off in integers, so nothing cancels in f32.
float add_terms(const uint type, const uint count, float total, Strip w[2], Int8Strip x[2]) {
    int sum = count == 2 ? x[0].sum + x[1].sum : x[0].sum, product = -int(zero_point(type)) * sum;
    UNROLL for (uint k = 0; k < count; k++) {
        ivec4 a = ivec4(w[k].codes), b = ivec4(x[k].codes);
        product += dotPacked4x8EXT(a.x, b.x);
        product += dotPacked4x8EXT(a.y, b.y);
        product += dotPacked4x8EXT(a.z, b.z);
        product += dotPacked4x8EXT(a.w, b.w);
    }
    float terms = w[0].scale * product;
    return total + x[0].scale * (has_offset(type) ? terms + w[0].offset * sum : terms);
}

void accumulate(const bool other, Row weights[COLUMNS], uint lane) {
    const uint type = other ? OTHER_TYPE : TYPE, strips = other ? OTHER_SHARE_STRIPS : SHARE_STRIPS;
    const bool spread = has_spread_shares(type);
    const uint joined = has_scale_per_32(type) && !spread ? 2 : 1;
    uvec2 activations[ROWS];
    UNROLL for (uint i = 0; i < ROWS; i++) activations[i] = int8_row(row_index(i));

    for (uint share = lane, shares = depth / (STRIP * strips); share < shares; share += LANES) {
        uint first = spread ? share / 2 * 8 + share % 2 : share * strips;
        uvec4 s = digits_of(first);
        UNROLL for (uint at = 0; at < strips; at += joined) {
            Strip w[COLUMNS][2];
            UNROLL for (uint k = 0; k < joined; k++) {
                uvec2 own = digits_of(at + k).xy;
                uvec4 digits = spread ? uvec4(s.x, own, s.w) : uvec4(own, s.zw);
                UNROLL for (uint j = 0; j < COLUMNS; j++) {
                    w[j][k] = unpack_uncentred(type, weights[j], first, digits);
                }
            }
            UNROLL for (uint i = 0; i < ROWS; i++) {
                Int8Strip x[2];
                UNROLL for (uint k = 0; k < joined; k++) {
                    x[k] = load_int8(activations[i], first + (spread ? 2 * at : at + k));
                }
                UNROLL for (uint j = 0; j < COLUMNS; j++) {
                    sums[i][j] = add_terms(type, joined, sums[i][j], w[j], x);
                }
            }
        }
    }
}
