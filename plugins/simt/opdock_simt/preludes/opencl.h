// The OpenCL prelude, and the list of all that any prelude defines.
//
// Before it come THREADS, the size of every block, WARP, which is 32 or 64, and RESIDENT, which
// only CUDA's prelude reads. Beyond this list the kernels use only what C99 and C++ share, with
// `exp`, `log`, `tanh`, `erf`, `sqrt`, `rsqrt`, `fabs`, `fma`, `fmax`, `fmin` and `rint` on floats,
// and `float4` and `uint4` as 16-byte aligned structs of `x`, `y`, `z` and `w`.
//
// The OpenCL plugin sets SUBGROUPS, INTEGER_DOT and NVIDIA_DP4A to 1 once each passes its check.

typedef char i8; // Signed on every platform.
typedef uchar u8;
typedef ushort u16;
typedef int i32;
typedef uint u32;
typedef long i64;
typedef ulong u64;

#if SUBGROUPS && defined(cl_khr_subgroups)
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif
#if SUBGROUPS && defined(cl_intel_required_subgroup_size)
#define WARP_WIDE __attribute__((intel_reqd_sub_group_size(WARP)))
#else
#define WARP_WIDE
#endif

// Before the `void` of an entry point, whose name is not mangled.
#define KERNEL __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) WARP_WIDE
// Before any other function, which is always inlined.
#define DEVICE static inline __attribute__((always_inline))
// Declares a block's memory, at the top of a kernel.
#define SHARED __local
// Qualify a pointer into a buffer, and one into a block's memory.
#define GLOBAL __global
#define LOCAL __local
// Declares a constant array, outside any function. OpenCL 1.2 promises a kernel eight, in 64 KiB.
#define LOOKUP_TABLE __constant
// Before a loop of constant length over an array that must stay in registers.
#define UNROLL _Pragma("unroll")

// Blocks and grids have one axis.
DEVICE i32 thread_index(void) { return get_local_id(0); }
DEVICE u32 block_index(void) { return get_group_id(0); }

// Waits for the whole block, and orders its accesses to shared and to global memory.
DEVICE void sync_block(void) { barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); }

// The sum, and the `fmax`, over each run of WARP threads, given to all of them. The whole block
// calls these together. `scratch` is THREADS + THREADS / WARP floats that nothing else uses.
#if SUBGROUPS
DEVICE float warp_sum(LOCAL float *scratch, float x) { return sub_group_reduce_add(x); }
DEVICE float warp_max(LOCAL float *scratch, float x) { return sub_group_reduce_max(x); }
#else
DEVICE float warp_reduce(LOCAL float *scratch, float x, bool largest) {
    const i32 thread = thread_index();
    scratch[thread] = x;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (thread % WARP == 0) {
        for (i32 lane = 1; lane < WARP; lane++)
            x = largest ? fmax(x, scratch[thread + lane]) : x + scratch[thread + lane];
        scratch[THREADS + thread / WARP] = x;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return scratch[THREADS + thread / WARP];
}
DEVICE float warp_sum(LOCAL float *scratch, float x) { return warp_reduce(scratch, x, false); }
DEVICE float warp_max(LOCAL float *scratch, float x) { return warp_reduce(scratch, x, true); }
#endif

// Says that an address which was kept in memory is a buffer's. A load that might be from a block's
// memory would be ordered with those that are.
DEVICE GLOBAL u8 *as_global(GLOBAL u8 *address) { return address; }

// The same bits as another type.
DEVICE u32 float_bits(float x) { return as_uint(x); }
DEVICE float bits_float(u32 bits) { return as_float(bits); }

// An f16 in the low 16 bits. Subnormal ones are kept, and ties round to even.
DEVICE float half_to_float(u32 bits) {
    const u16 stored = bits;
    return vload_half(0, (const half *)&stored);
}
DEVICE u32 float_to_half(float x) {
    u16 stored;
    vstore_half_rte(x, 0, (half *)&stored);
    return stored;
}

// `sum` plus the dot product of two words of four signed bytes.
DEVICE i32 dot4(u32 a, u32 b, i32 sum) {
#if INTEGER_DOT
    return sum + dot_4x8packed_ss_int(a, b);
#elif NVIDIA_DP4A
    __asm__("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
#else
    const int4 terms = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    return sum + terms.x + terms.y + terms.z + terms.w;
#endif
}

// Each byte of `places`, from 0 to 7, picks one of the eight bytes of `low` and then `high`.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 places) {
    return as_uint(shuffle2(as_uchar4(low), as_uchar4(high), as_uchar4(places)));
}
