// The CUDA prelude. `opencl.h` says what each name means. It needs none of the toolkit's headers.

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, RESIDENT)
#define SHARED __shared__ __align__(16)
#define ALL_LANES 0xffffffffu
#define SHUFFLE_XOR(x, gap) __shfl_xor_sync(ALL_LANES, x, gap)

#include "cuda_and_hip.h"

DEVICE float half_to_float(u32 bits) {
    const u16 stored = bits;
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(stored));
    return x;
}
DEVICE u32 float_to_half(float x) {
    u16 stored;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(x));
    return stored;
}

// With `__cvta_global_to_generic` here, NVRTC 12.9 and 13.0 never finish compiling attention.
DEVICE u8 *as_global(u8 *address) { return address; }

// `exp` to about 2 + |x| ULP, which flushes subnormal results. Only CUDA and HIP have it.
DEVICE float fast_exp(float x) {
    const float power = x * 1.442695041f;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(power));
    return x;
}

DEVICE i32 dot4(u32 a, u32 b, i32 sum) {
#if __CUDA_ARCH__ >= 610
    asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));
#else
    UNROLL for (i32 shift = 0; shift < 32; shift += 8) sum += (i8)(a >> shift) * (i8)(b >> shift);
#endif
    return sum;
}

// The instruction takes its four places as the nibbles of 16 bits.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 places) {
    return __byte_perm(low, high, __byte_perm(places | places >> 4, 0, 0x4420));
}
