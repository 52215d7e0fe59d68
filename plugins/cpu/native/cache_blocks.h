// Q8_0 and Q4_0 as a KV cache holds them: in a file's layout, which kernels also write.
//
// A block is an f16 d and then its codes. Q4_0 keeps element i in the low half of byte i, and
// element i + 16 in the high half.
#pragma once

#include "formats.h"
#include "simd.h"

enum { D_BYTES = 2, Q8_LARGEST = 127, Q4_ZERO = 8, Q4_LARGEST_CODE = 15 };

// The eight elements from `at` on, of a row of a plain type or of one of these two.
OD_INLINE vf cache_load_as(od_row row, int type, int64_t at) {
    if (type != OD_q8_0 && type != OD_q4_0) return row_load_as(row, type, at, 0);
    const char *block = row.data + (uint64_t)at / BLOCK * row.stride, *codes = block + D_BYTES;
    vf d = vf_splat(from_f16(load_u16(block)));
    if (type == OD_q8_0) return vf_mul(d, vf_load_i8(codes + (uint64_t)at % BLOCK));
    vf code = vf_load_nibbles(codes + (uint64_t)at % HALF_BLOCK, at & HALF_BLOCK);
    return vf_mul(d, vf_sub(code, vf_splat(Q4_ZERO)));
}

// The largest magnitude of the block of `x` at `at`, which it loads. NaN if a value is not finite.
OD_INLINE float load_block(vf values[BLOCK / LANES], od_row x, int64_t at) {
    vf top = vf_zero(), probe = vf_zero();
    for (int i = 0; i < BLOCK / LANES; i++) {
        values[i] = row_load(x, at + i * LANES);
        top = vf_max(top, vf_abs(values[i]));
        probe = vf_fma(values[i], vf_zero(), probe);
    }
    return vf_largest(top) + vf_total(probe);
}

// Quantizes the block of `x` at `at` as GGUF's reference does. One that has a value that is not
// finite becomes all NaN.
void encode_cache_block(char *block, int type, od_row x, int64_t at);
