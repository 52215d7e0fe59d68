// The intrinsics of the instruction set being compiled. OD_AVX512 comes with OD_AVX2.
//
// With OD_EMULATED they are SIMDe's, so that any processor can test any set's kernels.
#pragma once

#ifdef OD_EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#ifdef OD_NEON
#include <simde/arm/neon.h>
#else
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#ifndef _mm512_cvtepi8_epi32 // The one that SIMDe 0.8 lacks.
#define _mm512_cvtepi8_epi32(x)                                                                    \
    _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_cvtepi8_epi32(x)),                            \
                       _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)), 1)
#endif
#endif
#elif defined(OD_NEON)
#include <arm_neon.h>
#elif defined(OD_AVX2)
#include <immintrin.h>
#endif

#if defined(OD_AVX2) && defined(__GNUC__) && !defined(OD_EMULATED)
#define OD_AVX2_ASSEMBLY
#endif
