// Which builds this processor can run. Python asks the portable one, before it loads another.
#include <string.h>

#include "task.h"

#if defined(_M_X64) || defined(__x86_64__)

#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif

typedef struct {
    unsigned eax, ebx, ecx, edx;
} leaf;

static leaf cpuid(unsigned number) {
    leaf x = {0};
#ifdef _MSC_VER
    __cpuidex((int *)&x, (int)number, 0);
#else
    __get_cpuid_count(number, 0, &x.eax, &x.ebx, &x.ecx, &x.edx);
#endif
    return x;
}

// A bit for each kind of register that the system saves.
static unsigned saved_registers(void) {
#ifdef _MSC_VER
    return (unsigned)_xgetbv(0);
#else
    unsigned saved;
    __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    return saved;
#endif
}

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static bool has(const char *isa) {
    const unsigned fma = 1u << 12, os_saves = 1u << 27, f16c = 1u << 29, avx2 = 1u << 5;
    const unsigned f = 1u << 16, dq = 1u << 17, bw = 1u << 30, vl = 1u << 31, vnni = 1u << 11;
    const unsigned ymm = 0x6, zmm = 0xE0;
    leaf extended = cpuid(7);
    if (!has_all(cpuid(1).ecx, fma | os_saves | f16c)) return false;
    if (!has_all(extended.ebx, avx2) || !has_all(saved_registers(), ymm)) return false;
    return strcmp(isa, "avx2") == 0 ||
           (strcmp(isa, "avx512") == 0 && has_all(extended.ebx, f | dq | bw | vl) &&
            has_all(extended.ecx, vnni) && has_all(saved_registers(), zmm));
}

#elif defined(__aarch64__) && defined(__linux__)

#include <sys/auxv.h>

static bool has(const char *isa) {
    return strcmp(isa, "neon") == 0 && getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}

#elif defined(__aarch64__) && defined(__APPLE__)

static bool has(const char *isa) { return strcmp(isa, "neon") == 0; } // Every such Mac has sdot.

#else

static bool has(const char *isa) { return (void)isa, false; }

#endif

OPDOCK_EXPORT bool od_can_run(const char *isa) { return strcmp(isa, "portable") == 0 || has(isa); }
