// `vf`, eight floats, on AVX2 with FMA and F16C. simd_portable.h documents the operations.
#pragma once

#include "scalars.h"

typedef __m256 vf;

OD_INLINE __m128i load_16_bytes(const void *p) { return _mm_loadu_si128(p); }
OD_INLINE __m256i load_32_bytes(const void *p) { return _mm256_loadu_si256(p); }

OD_INLINE vf vf_splat(float x) { return _mm256_set1_ps(x); }
OD_INLINE vf vf_load(const void *p) { return _mm256_loadu_ps((const float *)p); }
OD_INLINE void vf_store(void *p, vf x) { _mm256_storeu_ps((float *)p, x); }
OD_INLINE vf vf_add(vf a, vf b) { return _mm256_add_ps(a, b); }
OD_INLINE vf vf_sub(vf a, vf b) { return _mm256_sub_ps(a, b); }
OD_INLINE vf vf_mul(vf a, vf b) { return _mm256_mul_ps(a, b); }
OD_INLINE vf vf_div(vf a, vf b) { return _mm256_div_ps(a, b); }
OD_INLINE vf vf_max(vf a, vf b) { return _mm256_max_ps(a, b); }
OD_INLINE vf vf_min(vf a, vf b) { return _mm256_min_ps(a, b); }
OD_INLINE vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
OD_INLINE vf vf_sqrt(vf x) { return _mm256_sqrt_ps(x); }
OD_INLINE vf vf_abs(vf x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x); }

OD_INLINE vf vf_if_less(vf a, vf b, vf then, vf otherwise) {
    return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

OD_INLINE vf vf_bits_to_exponent(vf x) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23));
}

OD_INLINE vf vf_load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }

OD_INLINE vf vf_load_bf16(const void *p) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(p)), 16));
}

OD_INLINE vf vf_load_i8(const void *p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(p)));
}

OD_INLINE vf vf_load_nibbles(const void *p, bool high) {
    __m256i bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(p));
    return _mm256_cvtepi32_ps(high ? _mm256_srli_epi32(bytes, 4)
                                   : _mm256_and_si256(bytes, _mm256_set1_epi32(0xF)));
}

OD_INLINE vf vf_load_exponents(const void *p) {
    __m256i e = _mm256_cvtepu8_epi32(_mm_loadl_epi64(p)), one = _mm256_set1_epi32(1);
    __m256i subnormal = _mm256_slli_epi32(_mm256_add_epi32(e, one), 21);
    __m256i normal = _mm256_slli_epi32(_mm256_sub_epi32(e, one), 23);
    return _mm256_castsi256_ps(_mm256_max_epi32(subnormal, normal));
}

OD_INLINE void vf_store_f16(void *p, vf x) {
    _mm_storeu_si128(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

OD_INLINE void vf_store_i8(int8_t *p, const vf x[4]) {
    __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[1]));
    __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(x[2]), _mm256_cvtps_epi32(x[3]));
    // The packs work within 128-bit halves, which leaves the groups of four out of order.
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256((void *)p,
                        _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order));
}

OD_INLINE float vf_total(vf x) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}

OD_INLINE float vf_largest(vf x) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

OD_INLINE void vf_transpose(vf x[8]) {
    vf pairs[8], quads[8];
    OD_UNROLL
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(x[i], x[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(x[i], x[i + 1]);
    }
    OD_UNROLL
    for (int i = 0; i < 4; i++) {
        int from = i / 2 * 4 + i % 2;
        quads[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], _MM_SHUFFLE(1, 0, 1, 0));
        quads[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], _MM_SHUFFLE(3, 2, 3, 2));
    }
    OD_UNROLL
    for (int i = 0; i < 4; i++) {
        x[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        x[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}
