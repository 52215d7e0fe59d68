// `vp`, sixteen floats: one for each row of a panel. Its operations are those of `vf`.
#pragma once

#include "simd.h"

enum { PANEL = 2 * LANES };

#ifdef OD_AVX512

typedef __m512 vp;

OD_INLINE vp vp_of(vf low, vf high) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
}

OD_INLINE vp vp_splat(float x) { return _mm512_set1_ps(x); }
OD_INLINE vp vp_load(const void *p) { return _mm512_loadu_ps(p); }
OD_INLINE vp vp_load_f16(const char *p) { return _mm512_cvtph_ps(load_32_bytes(p)); }
OD_INLINE void vp_store(void *p, vp x) { _mm512_storeu_ps(p, x); }
OD_INLINE vp vp_mul(vp a, vp b) { return _mm512_mul_ps(a, b); }
OD_INLINE vp vp_fma(vp a, vp b, vp c) { return _mm512_fmadd_ps(a, b, c); }

#else

typedef struct {
    vf low, high;
} vp;

OD_INLINE vp vp_of(vf low, vf high) { return (vp){low, high}; }
OD_INLINE vp vp_splat(float x) { return vp_of(vf_splat(x), vf_splat(x)); }
OD_INLINE vp vp_load(const void *p) { return vp_of(vf_load(p), vf_load((const float *)p + LANES)); }
OD_INLINE vp vp_load_f16(const char *p) {
    return vp_of(vf_load_f16(p), vf_load_f16(p + 2 * LANES));
}

OD_INLINE void vp_store(void *p, vp x) {
    vf_store(p, x.low);
    vf_store((float *)p + LANES, x.high);
}

OD_INLINE vp vp_mul(vp a, vp b) { return vp_of(vf_mul(a.low, b.low), vf_mul(a.high, b.high)); }

OD_INLINE vp vp_fma(vp a, vp b, vp c) {
    return vp_of(vf_fma(a.low, b.low, c.low), vf_fma(a.high, b.high, c.high));
}

#endif

// vp_fma, in the registers of `sum`. Left alone, GCC moves an unrolled loop's sums about, and
// spills.
OD_INLINE void vp_accumulate(vp *sum, vp a, vp b) {
#if defined(OD_AVX2_ASSEMBLY) && !defined(OD_AVX512)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum->low) : "x"(a.low), "x"(b.low));
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum->high) : "x"(a.high), "x"(b.high));
#else
    *sum = vp_fma(a, b, *sum);
#endif
}

OD_INLINE vp vp_zero(void) { return vp_splat(0); }
OD_INLINE vp vp_load_i8(const char *p) { return vp_of(vf_load_i8(p), vf_load_i8(p + LANES)); }

OD_INLINE vp vp_load_exponents(const char *p) {
    return vp_of(vf_load_exponents(p), vf_load_exponents(p + LANES));
}

OD_INLINE vp vp_load_plain(const char *p, int type) {
    if (type == OD_bf16) return vp_of(vf_load_bf16(p), vf_load_bf16(p + 2 * LANES));
    return type == OD_f16 ? vp_load_f16(p) : vp_load(p);
}
