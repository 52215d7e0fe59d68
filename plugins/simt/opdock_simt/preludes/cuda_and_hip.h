// What the CUDA and HIP preludes share. Each defines SHUFFLE_XOR first.

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

#define DEVICE static __device__ __forceinline__
#define GLOBAL
#define LOCAL
// In global memory, since a warp reads `__constant__` one address at a time.
#define LOOKUP_TABLE static __device__ const
#define UNROLL _Pragma("unroll")

DEVICE i32 thread_index(void) { return threadIdx.x; }
DEVICE u32 block_index(void) { return blockIdx.x; }
DEVICE void sync_block(void) { __syncthreads(); }

DEVICE float warp_sum(float *scratch, float x) {
    UNROLL for (i32 gap = WARP / 2; gap; gap /= 2) x += SHUFFLE_XOR(x, gap);
    return x;
}
DEVICE float warp_max(float *scratch, float x) {
    UNROLL for (i32 gap = WARP / 2; gap; gap /= 2) x = fmax(x, SHUFFLE_XOR(x, gap));
    return x;
}

DEVICE u32 float_bits(float x) { return __float_as_uint(x); }
DEVICE float bits_float(u32 bits) { return __uint_as_float(bits); }
