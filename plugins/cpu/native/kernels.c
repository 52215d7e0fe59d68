// How Python finds kernels, types and kinds, and learns what this processor can run.
#include <string.h>

#include "task.h"

#if defined(_M_X64)
#include <intrin.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

#define OD_RETURN_CONSTANT(item)                                                                   \
    if (strcmp(name, #item) == 0) return OD_##item;
#define OD_RETURN_KERNEL(item)                                                                     \
    if (strcmp(name, #item) == 0) return &od_##item;

// The number of a type or a kind, or -1.
OD_EXPORT int32_t od_constant(const char *name) {
    OD_TYPES(OD_RETURN_CONSTANT)
    OD_KINDS(OD_RETURN_CONSTANT)
    return -1;
}

OD_EXPORT const od_kernel *od_find_kernel(const char *name) {
    OD_KERNELS(OD_RETURN_KERNEL)
    return NULL;
}

OD_EXPORT int64_t od_task_size(void) { return sizeof(od_task); }

// Fills in the fields that follow from the shapes. It reads no data.
OD_EXPORT void od_prepare(od_task *task) {
    const od_kernel *kernel = task->kernel;
    task->chunks = kernel->chunks(task);
    task->scratch_bytes = kernel->scratch ? round_up(kernel->scratch(task), CACHE_LINE) : 0;
    task->prepared_bytes = kernel->prepared ? kernel->prepared(task) : 0;
}

// Whether the processor has AVX2, FMA and F16C, and the system saves their registers.
OD_EXPORT bool od_has_avx2(void) {
#if defined(_M_X64) || defined(__x86_64__)
    enum { EBX = 1, ECX = 2 };
    const unsigned fma = 1u << 12, os_saves = 1u << 27, f16c = 1u << 29, avx2 = 1u << 5;
    const unsigned needed = fma | os_saves | f16c, vector_registers = 6;
    unsigned basic[4] = {0}, extended[4] = {0}, saved;
#ifdef _MSC_VER
    __cpuid((int *)basic, 1);
    __cpuidex((int *)extended, 7, 0);
    if ((basic[ECX] & needed) != needed) return false;
    saved = (unsigned)_xgetbv(0);
#else
    __get_cpuid(1, &basic[0], &basic[1], &basic[2], &basic[3]);
    __get_cpuid_count(7, 0, &extended[0], &extended[1], &extended[2], &extended[3]);
    if ((basic[ECX] & needed) != needed) return false;
    __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
#endif
    return (extended[EBX] & avx2) && (saved & vector_registers) == vector_registers;
#else
    return false;
#endif
}
