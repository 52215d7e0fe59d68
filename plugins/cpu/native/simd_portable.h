// `vf`, eight floats, in plain C. Compilers turn most of these loops into vector instructions.
#pragma once

#include "scalars.h"

typedef struct {
    float lane[8];
} vf;

#define VF_EACH(expression)                                                                        \
    vf result;                                                                                     \
    for (int i = 0; i < 8; i++) result.lane[i] = (expression);                                     \
    return result

OD_INLINE vf vf_splat(float x) { VF_EACH(x); }
OD_INLINE vf vf_load(const void *p) { VF_EACH(load_f32((const char *)p + 4 * i)); }
OD_INLINE void vf_store(void *p, vf x) { memcpy(p, x.lane, sizeof x); }
OD_INLINE vf vf_add(vf a, vf b) { VF_EACH(a.lane[i] + b.lane[i]); }
OD_INLINE vf vf_sub(vf a, vf b) { VF_EACH(a.lane[i] - b.lane[i]); }
OD_INLINE vf vf_mul(vf a, vf b) { VF_EACH(a.lane[i] * b.lane[i]); }
OD_INLINE vf vf_div(vf a, vf b) { VF_EACH(a.lane[i] / b.lane[i]); }
// Both give `b` where either is NaN.
OD_INLINE vf vf_max(vf a, vf b) { VF_EACH(a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
OD_INLINE vf vf_min(vf a, vf b) { VF_EACH(a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }
// a * b + c, rounded once or twice.
OD_INLINE vf vf_fma(vf a, vf b, vf c) { VF_EACH(a.lane[i] * b.lane[i] + c.lane[i]); }
OD_INLINE vf vf_sqrt(vf x) { VF_EACH(sqrtf(x.lane[i])); }
OD_INLINE vf vf_abs(vf x) { VF_EACH(fabsf(x.lane[i])); }

OD_INLINE vf vf_if_less(vf a, vf b, vf then, vf otherwise) {
    VF_EACH(a.lane[i] < b.lane[i] ? then.lane[i] : otherwise.lane[i]);
}

// The float whose exponent field is the lowest bits of `x`.
OD_INLINE vf vf_bits_to_exponent(vf x) { VF_EACH(float_of(bits_of(x.lane[i]) << 23)); }

OD_INLINE vf vf_load_f16(const void *p) { VF_EACH(from_f16(load_u16((const char *)p + 2 * i))); }
OD_INLINE vf vf_load_bf16(const void *p) { VF_EACH(from_bf16(load_u16((const char *)p + 2 * i))); }
OD_INLINE vf vf_load_i8(const void *p) { VF_EACH(((const int8_t *)p)[i]); }
OD_INLINE vf vf_load_exponents(const void *p) { VF_EACH(from_exponent(((const uint8_t *)p)[i])); }

// The high or the low halves of eight bytes.
OD_INLINE vf vf_load_nibbles(const void *p, bool high) {
    VF_EACH((float)(((const uint8_t *)p)[i] >> (high ? 4 : 0) & 0xF));
}

OD_INLINE void vf_store_f16(void *p, vf x) {
    for (int i = 0; i < 8; i++) store_u16((char *)p + 2 * i, to_f16(x.lane[i]));
}

// Rounds 32 values, each from -127 to 127, to the nearest integers.
OD_INLINE void vf_store_i8(int8_t *p, const vf x[4]) {
    for (int i = 0; i < 32; i++) p[i] = (int8_t)lrintf(x[i / 8].lane[i % 8]);
}

OD_INLINE float vf_total(vf x) {
    float total = 0;
    for (int i = 0; i < 8; i++) total += x.lane[i];
    return total;
}

OD_INLINE float vf_largest(vf x) {
    float largest = x.lane[0];
    for (int i = 1; i < 8; i++) largest = largest > x.lane[i] ? largest : x.lane[i];
    return largest;
}

// Transposes the matrix whose rows are these eight vectors.
OD_INLINE void vf_transpose(vf x[8]) {
    for (int i = 0; i < 8; i++) {
        for (int j = 0; j < i; j++) {
            float below = x[i].lane[j];
            x[i].lane[j] = x[j].lane[i];
            x[j].lane[i] = below;
        }
    }
}
