// Loads and stores of single values in each plain type.
#pragma once

#include <math.h>
#include <string.h>

#include "intrinsics.h"
#include "task.h"

OD_INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

OD_INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

OD_INLINE int32_t load_i32(const char *p) {
    int32_t x;
    memcpy(&x, p, sizeof x);
    return x;
}

OD_INLINE float load_f32(const char *p) {
    float x;
    memcpy(&x, p, sizeof x);
    return x;
}

OD_INLINE uint16_t load_u16(const char *p) {
    uint16_t x;
    memcpy(&x, p, sizeof x);
    return x;
}

OD_INLINE void store_i32(char *p, int32_t x) { memcpy(p, &x, sizeof x); }
OD_INLINE void store_u16(char *p, uint16_t x) { memcpy(p, &x, sizeof x); }
OD_INLINE void store_f32(char *p, float x) { memcpy(p, &x, sizeof x); }

// An element of an i32 view of two axes.
OD_INLINE int64_t entry_at(const od_view *matrix, int64_t row, int64_t column) {
    return load_i32(matrix->data + row * matrix->stride[2] + column * matrix->stride[3]);
}

// Copies `count` units of `size` bytes.
OD_INLINE void copy_strided(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                            int64_t count, int size) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * to_stride, from + i * from_stride, size);
}

#ifdef OD_AVX2

OD_INLINE float from_f16(uint16_t h) { return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(h))); }

OD_INLINE uint16_t to_f16(float x) {
    return (uint16_t)_mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ss(x), _MM_FROUND_TO_NEAREST_INT));
}

#else

enum { F16_INFINITY = 0x7C00, F16_NAN = 0x7E00, F16_DROPPED_BITS = 13 };
#define F16_REBIAS ((127u - 15u) << 23)

OD_INLINE float from_f16(uint16_t h) {
    uint32_t sign = (uint32_t)(h & 0x8000) << 16, rest = h & 0x7FFF;
    uint32_t wide = (rest << F16_DROPPED_BITS) + (rest >= F16_INFINITY ? 2 : 1) * F16_REBIAS;
    return float_of(sign | (rest < 0x400 ? bits_of((float)(int32_t)rest * 0x1p-24f) : wide));
}

OD_INLINE uint16_t to_f16(float x) {
    uint32_t sign = bits_of(x) >> 16 & 0x8000;
    float size = fabsf(x);
    if (!(size < 65520.0f)) return (uint16_t)(sign | (isnan(x) ? F16_NAN : F16_INFINITY));
    if (size < 0x1p-14f) return (uint16_t)(sign | (uint32_t)nearbyintf(size * 0x1p24f));
    uint32_t bits = bits_of(size) - F16_REBIAS;
    return (uint16_t)(sign | (bits + 0xFFF + (bits >> F16_DROPPED_BITS & 1)) >> F16_DROPPED_BITS);
}

#endif

OD_INLINE float from_bf16(uint16_t h) { return float_of((uint32_t)h << 16); }

OD_INLINE uint16_t to_bf16(float x) {
    uint32_t bits = bits_of(x);
    return isnan(x) ? 0x7FC0 : (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// 2^(e - 128). The two smallest are subnormal.
OD_INLINE float from_exponent(uint8_t e) {
    return float_of(e < 2 ? (e + 1u) << 21 : (e - 1u) << 23);
}

OD_INLINE int plain_size(int type) { return type == OD_f16 || type == OD_bf16 ? 2 : 4; }

OD_INLINE float load_plain(const char *p, int type) {
    switch (type) {
    case OD_f16: return from_f16(load_u16(p));
    case OD_bf16: return from_bf16(load_u16(p));
    case OD_i32: return (float)load_i32(p);
    default: return load_f32(p);
    }
}

OD_INLINE void store_plain(char *p, int type, float x) {
    switch (type) {
    case OD_f16: store_u16(p, to_f16(x)); break;
    case OD_bf16: store_u16(p, to_bf16(x)); break;
    default: store_f32(p, x);
    }
}

typedef enum { FIRST_LEVEL, SECOND_LEVEL } cache_level;

OD_INLINE void prefetch(uintptr_t address, cache_level level) {
    const char *later = (const char *)address;
#if defined(OD_AVX2)
    level == FIRST_LEVEL ? _mm_prefetch(later, _MM_HINT_T0) : _mm_prefetch(later, _MM_HINT_T1);
#elif defined(__GNUC__)
    level == FIRST_LEVEL ? __builtin_prefetch(later, 0, 3) : __builtin_prefetch(later, 0, 2);
#else
    (void)later, (void)level;
#endif
}
