// `vf`, eight floats, as two of Arm's vectors. simd_portable.h documents the operations.
#pragma once

#include "scalars.h"

typedef struct {
    float32x4_t low, high;
} vf;

#define VF_BOTH(operation)                                                                         \
    return (vf) { operation(a.low, b.low), operation(a.high, b.high) }

OD_INLINE vf vf_splat(float x) { return (vf){vdupq_n_f32(x), vdupq_n_f32(x)}; }
OD_INLINE vf vf_load(const void *p) { return (vf){vld1q_f32(p), vld1q_f32((const float *)p + 4)}; }
OD_INLINE void vf_store(void *p, vf x) { vst1q_f32(p, x.low), vst1q_f32((float *)p + 4, x.high); }
OD_INLINE vf vf_add(vf a, vf b) { VF_BOTH(vaddq_f32); }
OD_INLINE vf vf_sub(vf a, vf b) { VF_BOTH(vsubq_f32); }
OD_INLINE vf vf_mul(vf a, vf b) { VF_BOTH(vmulq_f32); }
OD_INLINE vf vf_div(vf a, vf b) { VF_BOTH(vdivq_f32); }
OD_INLINE vf vf_sqrt(vf x) { return (vf){vsqrtq_f32(x.low), vsqrtq_f32(x.high)}; }
OD_INLINE vf vf_abs(vf x) { return (vf){vabsq_f32(x.low), vabsq_f32(x.high)}; }

OD_INLINE vf vf_fma(vf a, vf b, vf c) {
    return (vf){vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}

OD_INLINE vf vf_if_less(vf a, vf b, vf then, vf otherwise) {
    return (vf){vbslq_f32(vcltq_f32(a.low, b.low), then.low, otherwise.low),
                vbslq_f32(vcltq_f32(a.high, b.high), then.high, otherwise.high)};
}

// Arm's own max and min treat NaN differently from the other instruction sets'.
OD_INLINE vf vf_max(vf a, vf b) { return vf_if_less(b, a, a, b); }
OD_INLINE vf vf_min(vf a, vf b) { return vf_if_less(a, b, a, b); }

OD_INLINE vf vf_of_bits(uint32x4_t low, uint32x4_t high) {
    return (vf){vreinterpretq_f32_u32(low), vreinterpretq_f32_u32(high)};
}

OD_INLINE vf vf_of_bytes(int8x8_t x) {
    int16x8_t wide = vmovl_s8(x);
    return (vf){vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide))),
                vcvtq_f32_s32(vmovl_s16(vget_high_s16(wide)))};
}

OD_INLINE vf vf_bits_to_exponent(vf x) {
    return vf_of_bits(vshlq_n_u32(vreinterpretq_u32_f32(x.low), 23),
                      vshlq_n_u32(vreinterpretq_u32_f32(x.high), 23));
}

OD_INLINE vf vf_load_f16(const void *p) {
    uint16x8_t x = vld1q_u16(p);
    return (vf){vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(x))),
                vcvt_f32_f16(vreinterpret_f16_u16(vget_high_u16(x)))};
}

OD_INLINE vf vf_load_bf16(const void *p) {
    uint16x8_t x = vld1q_u16(p);
    return vf_of_bits(vshlq_n_u32(vmovl_u16(vget_low_u16(x)), 16),
                      vshlq_n_u32(vmovl_u16(vget_high_u16(x)), 16));
}

OD_INLINE vf vf_load_i8(const void *p) { return vf_of_bytes(vld1_s8(p)); }

OD_INLINE vf vf_load_nibbles(const void *p, bool high) {
    uint8x8_t x = vld1_u8(p);
    return vf_of_bytes(vreinterpret_s8_u8(high ? vshr_n_u8(x, 4) : vand_u8(x, vdup_n_u8(0xF))));
}

OD_INLINE uint32x4_t exponent_bits(uint16x4_t x) {
    int32x4_t e = vreinterpretq_s32_u32(vmovl_u16(x)), one = vdupq_n_s32(1);
    int32x4_t subnormal = vshlq_n_s32(vaddq_s32(e, one), 21);
    return vreinterpretq_u32_s32(vmaxq_s32(subnormal, vshlq_n_s32(vsubq_s32(e, one), 23)));
}

OD_INLINE vf vf_load_exponents(const void *p) {
    uint16x8_t e = vmovl_u8(vld1_u8(p));
    return vf_of_bits(exponent_bits(vget_low_u16(e)), exponent_bits(vget_high_u16(e)));
}

OD_INLINE void vf_store_f16(void *p, vf x) {
    vst1q_u16(p, vcombine_u16(vreinterpret_u16_f16(vcvt_f16_f32(x.low)),
                              vreinterpret_u16_f16(vcvt_f16_f32(x.high))));
}

OD_INLINE void vf_store_i8(int8_t *p, const vf x[4]) {
    OD_UNROLL
    for (int i = 0; i < 4; i++) {
        int16x8_t wide =
            vcombine_s16(vmovn_s32(vcvtnq_s32_f32(x[i].low)), vmovn_s32(vcvtnq_s32_f32(x[i].high)));
        vst1_s8(p + 8 * i, vmovn_s16(wide));
    }
}

OD_INLINE float vf_total(vf x) { return vaddvq_f32(vaddq_f32(x.low, x.high)); }
OD_INLINE float vf_largest(vf x) { return vmaxvq_f32(vmaxq_f32(x.low, x.high)); }

OD_INLINE void transpose_four(float32x4_t *a, float32x4_t *b, float32x4_t *c, float32x4_t *d) {
    float32x4_t ac_low = vzip1q_f32(*a, *c), ac_high = vzip2q_f32(*a, *c);
    float32x4_t bd_low = vzip1q_f32(*b, *d), bd_high = vzip2q_f32(*b, *d);
    *a = vzip1q_f32(ac_low, bd_low), *b = vzip2q_f32(ac_low, bd_low);
    *c = vzip1q_f32(ac_high, bd_high), *d = vzip2q_f32(ac_high, bd_high);
}

OD_INLINE void vf_transpose(vf x[8]) {
    OD_UNROLL
    for (int i = 0; i < 8; i += 4) {
        transpose_four(&x[i].low, &x[i + 1].low, &x[i + 2].low, &x[i + 3].low);
        transpose_four(&x[i].high, &x[i + 1].high, &x[i + 2].high, &x[i + 3].high);
    }
    OD_UNROLL
    for (int i = 0; i < 4; i++) {
        float32x4_t upper = x[i].high;
        x[i].high = x[i + 4].low;
        x[i + 4].low = upper;
    }
}
