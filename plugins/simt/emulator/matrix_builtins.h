// The matrix instructions, as a kernel's source names them. `matrix.cpp` carries them out.

#ifdef __CUDA_ARCH__

// A shared address counts from the start of the block's memory.
static inline unsigned long __cvta_generic_to_shared(const void *pointer) {
    const char *at = static_cast<const char *>(pointer);
    if (at < __start_shared_memory || at >= __stop_shared_memory) __builtin_trap();
    return at - __start_shared_memory;
}

// `compiler.py` passes each of PTX's vectors as an array, and the destination as one of pointers.
#define PTX_LDMATRIX(name, instruction)                                                            \
    EMULATED_INLINE void ptx_ldmatrix_sync_aligned_##name(unsigned *const(&d)[4], unsigned at) {   \
        if (at % 16 || at + 16ul > __stop_shared_memory - __start_shared_memory) __builtin_trap(); \
        unsigned result[4];                                                                        \
        emulated_matrix(instruction, {__start_shared_memory + at, nullptr, nullptr, result});      \
        *d[0] = result[0], *d[1] = result[1], *d[2] = result[2], *d[3] = result[3];                \
    }
#define PTX_MMA(name, instruction, Sum, a_words, b_words, sums)                                    \
    EMULATED_INLINE void ptx_mma_sync_aligned_##name(                                              \
        Sum *const(&d)[sums], const unsigned (&a)[a_words], const unsigned (&b)[b_words],          \
        const Sum(&c)[sums]) {                                                                     \
        Sum result[sums];                                                                          \
        emulated_matrix(instruction, {a, b, c, result});                                           \
        for (int i = 0; i < sums; i++) *d[i] = result[i];                                          \
    }

#if __CUDA_ARCH__ >= 750
PTX_LDMATRIX(m8n8_x4_shared_b16, LDMATRIX_X4)
PTX_LDMATRIX(m8n8_x4_trans_shared_b16, LDMATRIX_X4_TRANS)
PTX_MMA(m8n8k16_row_col_s32_s8_s8_s32, MMA_M8N8K16_S8, int, 1, 1, 2)
PTX_MMA(m16n8k8_row_col_f32_f16_f16_f32, MMA_M16N8K8_F16, float, 2, 1, 4)
#endif
#if __CUDA_ARCH__ >= 800
PTX_MMA(m16n8k16_row_col_s32_s8_s8_s32, MMA_M16N8K16_S8, int, 2, 1, 4)
PTX_MMA(m16n8k32_row_col_s32_s8_s8_s32, MMA_M16N8K32_S8, int, 4, 2, 4)
PTX_MMA(m16n8k16_row_col_f32_f16_f16_f32, MMA_M16N8K16_F16, float, 4, 2, 4)

// The first operand goes to the upper half.
static inline unsigned ptx_cvt_rn_f16x2_f32(float a, float b) {
    return unsigned(ptx_cvt_rn_f16_f32(a)) << 16 | ptx_cvt_rn_f16_f32(b);
}
#endif

#else

namespace emulated {

template <class T, int count> using Vector __attribute__((vector_size(sizeof(T) * count))) = T;

// Unsigned operands, clamping and MFMA's broadcasts are not emulated.
template <class Operand, class Sums>
EMULATED_INLINE Sums multiply(MatrixInstruction instruction, Operand a, Operand b, Sums c,
                              bool modified = false) {
    if (modified) __builtin_trap();
    Sums d;
    emulated_matrix(instruction, {&a, &b, &c, &d});
    return d;
}

} // namespace emulated

static inline void __builtin_amdgcn_sched_barrier(int) {}

#define AMD_WMMA_F16(name, instruction, halves)                                                    \
    EMULATED_INLINE auto __builtin_amdgcn_wmma_##name(emulated::Vector<_Float16, halves> a,        \
                                                      emulated::Vector<_Float16, halves> b,        \
                                                      emulated::Vector<float, 8> c) {              \
        return emulated::multiply(instruction, a, b, c);                                           \
    }
#define AMD_WMMA_IU8(name, instruction, words)                                                     \
    EMULATED_INLINE auto __builtin_amdgcn_wmma_##name(                                             \
        bool a_signed, emulated::Vector<int, words> a, bool b_signed,                              \
        emulated::Vector<int, words> b, emulated::Vector<int, 8> c, bool clamp) {                  \
        return emulated::multiply(instruction, a, b, c, !a_signed || !b_signed || clamp);          \
    }
#define AMD_MFMA(name, instruction, Operand, Sum)                                                  \
    EMULATED_INLINE auto __builtin_amdgcn_mfma_##name(                                             \
        Operand a, Operand b, emulated::Vector<Sum, 4> c, int cbsz, int abid, int blgp) {          \
        return emulated::multiply(instruction, a, b, c, cbsz || abid || blgp);                     \
    }

#if defined(__GFX11__)
AMD_WMMA_F16(f32_16x16x16_f16_w32, RDNA3_WMMA_F16, 16)
AMD_WMMA_IU8(i32_16x16x16_iu8_w32, RDNA3_WMMA_IU8, 4)
#elif defined(__GFX12__)
AMD_WMMA_F16(f32_16x16x16_f16_w32_gfx12, RDNA4_WMMA_F16, 8)
AMD_WMMA_IU8(i32_16x16x16_iu8_w32_gfx12, RDNA4_WMMA_IU8, 2)
#elif defined(__gfx90a__) || defined(__gfx942__)
namespace emulated {
using FourHalves = Vector<_Float16, 4>;
}
AMD_MFMA(f32_16x16x16f16, MFMA_16X16X16_F16, emulated::FourHalves, float)
#ifdef __gfx90a__
AMD_MFMA(i32_16x16x16i8, MFMA_16X16X16_I8, int, int)
#else
AMD_MFMA(i32_16x16x32_i8, MFMA_16X16X32_I8, long, int)
#endif
#endif

#endif
