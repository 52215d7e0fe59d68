// Comes before every source. It has the macros that mutants and probes use.

// The value that `x` has after a stay in a narrower integer. Its type stays the same.
#define NARROWED(type, x) ((__typeof__((x) + 0))(type)(x))
#define AS_INT8(x) NARROWED(signed char, x)
#define AS_UINT8(x) NARROWED(unsigned char, x)
#define AS_INT16(x) NARROWED(short, x)
#define AS_UINT16(x) NARROWED(unsigned short, x)
#define AS_INT32(x) NARROWED(int, x)
#define AS_UINT32(x) NARROWED(unsigned, x)

#ifdef __cplusplus
#define PROBE_AUTO auto
#else
#define PROBE_AUTO __auto_type
#endif

// A byte for each mutant, in a file that the device's process maps.
extern __attribute__((visibility("default"))) unsigned char *const probe_hits;

// Notes that mutant `number` would have gone astray here. The comment in the assembly stays only if
// the compiler finds that possible, and so shows which units the mutant can change.
#define PROBE(number, differs)                                                                     \
    if (differs) {                                                                                 \
        __asm__("# probe " #number);                                                               \
        if (!probe_hits[number]) probe_hits[number] = 1;                                           \
    }
