// The HIP prelude, for hiprtc. `opencl.h` says what each name means.

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS)
#define SHARED __shared__ __attribute__((aligned(16)))
#define SHUFFLE_XOR(x, gap) __shfl_xor(x, gap, WARP)

#include "cuda_and_hip.h"

DEVICE float half_to_float(u32 bits) { return __builtin_bit_cast(_Float16, (u16)bits); }
DEVICE u32 float_to_half(float x) { return __builtin_bit_cast(u16, (_Float16)x); }

DEVICE u8 *as_global(u8 *address) {
    return (u8 *)(__attribute__((address_space(1))) u8 *)(u64)address;
}

DEVICE float fast_exp(float x) { return __expf(x); }

// RDNA 3 and 4 have the first instruction. Vega 20, CDNA and RDNA 2 have the second.
DEVICE i32 dot4(u32 a, u32 b, i32 sum) {
#if __has_builtin(__builtin_amdgcn_sudot4)
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#elif __has_builtin(__builtin_amdgcn_sdot4)
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
    UNROLL for (i32 shift = 0; shift < 32; shift += 8) sum += (i8)(a >> shift) * (i8)(b >> shift);
    return sum;
#endif
}

DEVICE u32 pick_bytes(u32 low, u32 high, u32 places) {
    return __builtin_amdgcn_perm(high, low, places);
}
