// What NVRTC and hiprtc give a kernel without an include, for g++. It has no system header,
// which keeps a compile short and the kernels' names free.

#include "threads.h"

#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one at a time. The section lets the emulator poison it between them.
#define __shared__ static __attribute__((section("shared_memory")))

struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

EMULATED_INLINE void __syncthreads() { emulated_barrier(); }
static inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

static inline float exp(float x) { return __builtin_expf(x); }
static inline float log(float x) { return __builtin_logf(x); }
static inline float erf(float x) { return __builtin_erff(x); }
static inline float tanh(float x) { return __builtin_tanhf(x); }
static inline float sqrt(float x) { return __builtin_sqrtf(x); }
static inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
static inline float rint(float x) { return __builtin_rintf(x); }
static inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static inline float fabs(float x) { return __builtin_fabsf(x); }
static inline float fmax(float a, float b) { return a > b || b != b ? a : b; }
static inline float fmin(float a, float b) { return a < b || b != b ? a : b; }

namespace emulated {

static inline int dot(unsigned a, unsigned b, int sum) {
    typedef signed char Bytes __attribute__((vector_size(16)));
    typedef short Shorts __attribute__((vector_size(16)));
    typedef int Words __attribute__((vector_size(16)));
    typedef char Chars __attribute__((vector_size(16)));
    const Shorts x = __builtin_ia32_pmovsxbw128((Chars)Words{(int)a});
    const Shorts y = __builtin_ia32_pmovsxbw128((Chars)Words{(int)b});
    const Words pairs = __builtin_ia32_pmaddwd128(x, y);
    return sum + pairs[0] + pairs[1];
}

// Each field of `places`, `width` bits apart, names a byte. Codes past 7 are not emulated.
static inline unsigned pick(unsigned low, unsigned high, unsigned places, unsigned width) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned picked = 0;
    for (unsigned i = 0; i < 4; i++) {
        const unsigned place = places >> i * width & ((1 << width) - 1);
        if (place > 7) __builtin_trap();
        picked |= (bytes >> 8 * place & 0xff) << 8 * i;
    }
    return picked;
}

template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T *> = true;
template <int... I> struct Indices {};

template <auto function> struct Entry;
template <class... T, void (*function)(T...)> struct Entry<function> {
    static constexpr Parameter parameters[] = {{sizeof(T), is_pointer<T>}...};
    static constexpr unsigned count = sizeof...(T);

    template <int... I> static void run_blocks(Indices<I...>) {
        for (;;) {
            function(*static_cast<T *>(emulated_arguments[I])...);
            emulated_pause(AT_END);
        }
    }
    static void thread_main() { run_blocks(Indices<__integer_pack(int(count))...>{}); }
};

} // namespace emulated

extern "C" __attribute__((weak)) char __start_shared_memory[], __stop_shared_memory[];

#define EXPORT_KERNEL(name)                                                                        \
    extern "C" __attribute__((visibility("default")))                                              \
    const Kernel emulated_##name = {emulated::Entry<name>::thread_main,                            \
                                    emulated::Entry<name>::parameters,                             \
                                    emulated::Entry<name>::count,                                  \
                                    EMULATED_WARP,                                                 \
                                    __start_shared_memory,                                         \
                                    __stop_shared_memory};

#ifdef __CUDA_ARCH__

EMULATED_INLINE float __shfl_xor_sync(unsigned mask, float x, int gap) {
    if (mask != 0xffffffffu) __builtin_trap();
    return emulated_shuffle(x, gap);
}
static inline unsigned __byte_perm(unsigned low, unsigned high, unsigned places) {
    return emulated::pick(low, high, places, 4);
}

// `compiler.py` turns each inline PTX instruction into a call of one of these.
static inline float ptx_cvt_f32_f16(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
static inline unsigned short ptx_cvt_rn_f16_f32(float x) {
    return __builtin_bit_cast(unsigned short, (_Float16)x);
}
static inline float ptx_ex2_approx_ftz_f32(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
static inline int ptx_dp4a_s32_s32(unsigned a, unsigned b, int sum) {
    return emulated::dot(a, b, sum);
}

#else

static inline float __expf(float x) { return __builtin_expf(x); }
EMULATED_INLINE float __shfl_xor(float x, int gap, int width) {
    if (width != EMULATED_WARP) __builtin_trap();
    return emulated_shuffle(x, gap);
}

#undef __has_builtin
#define __has_builtin(name) HAS##name
#define HAS__builtin_amdgcn_sdot4 (EMULATED_WARP == 64)
#define HAS__builtin_amdgcn_sudot4 (EMULATED_WARP == 32)

static inline int __builtin_amdgcn_sdot4(int a, int b, int sum, bool clamp) {
    if (clamp) __builtin_trap();
    return emulated::dot(a, b, sum);
}
static inline int __builtin_amdgcn_sudot4(bool a_signed, int a, bool b_signed, int b, int sum,
                                          bool clamp) {
    if (!a_signed || !b_signed) __builtin_trap();
    return __builtin_amdgcn_sdot4(a, b, sum, clamp);
}
static inline unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned places) {
    return emulated::pick(low, high, places, 8);
}

#endif

#include "matrix_builtins.h"
