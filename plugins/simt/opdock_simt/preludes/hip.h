// The HIP prelude, for hiprtc. `opencl.h` says what each name means.

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS)
#define DEVICE static __device__ __forceinline__
#define SHARED __shared__ __attribute__((aligned(16)))
#define GLOBAL
#define LOCAL
#define UNROLL _Pragma("unroll")

DEVICE i32 thread_index(void) { return threadIdx.x; }
DEVICE u32 block_index(void) { return blockIdx.x; }
DEVICE void sync_block(void) { __syncthreads(); }

DEVICE float warp_sum(float *scratch, float x) {
    UNROLL for (i32 gap = WARP / 2; gap; gap /= 2) x += __shfl_xor(x, gap, WARP);
    return x;
}
DEVICE float warp_max(float *scratch, float x) {
    UNROLL for (i32 gap = WARP / 2; gap; gap /= 2) x = fmax(x, __shfl_xor(x, gap, WARP));
    return x;
}

DEVICE u32 float_bits(float x) { return __float_as_uint(x); }
DEVICE float bits_float(u32 bits) { return __uint_as_float(bits); }

DEVICE float half_to_float(u32 bits) { return __builtin_bit_cast(_Float16, (u16)bits); }
DEVICE u32 float_to_half(float x) { return __builtin_bit_cast(u16, (_Float16)x); }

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
