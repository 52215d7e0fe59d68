// What a compiled kernel and the emulator know of each other.
#pragma once

struct Index {
    unsigned x, y, z;
};

struct Parameter {
    unsigned size;
    bool pointer;
};

// A module exports one of these for each kernel, as `emulated_<name>`.
struct Kernel {
    // A fiber's whole life: it is the same thread of one block after another, and never returns.
    void (*thread_main)();
    const Parameter *parameters;
    unsigned count;
    unsigned warp;
    char *shared, *shared_end;
};

enum MatrixInstruction {
    LDMATRIX_X4,
    LDMATRIX_X4_TRANS,
    MMA_M8N8K16_S8,
    MMA_M16N8K16_S8,
    MMA_M16N8K32_S8,
    MMA_M16N8K8_F16,
    MMA_M16N8K16_F16,
    RDNA3_WMMA_IU8,
    RDNA3_WMMA_F16,
    RDNA4_WMMA_IU8,
    RDNA4_WMMA_F16,
    MFMA_16X16X16_I8,
    MFMA_16X16X32_I8,
    MFMA_16X16X16_F16,
    MATRIX_INSTRUCTIONS,
};

// One lane's registers. For a load, `a` is the address that it names.
struct MatrixOperands {
    const void *a, *b, *c;
    void *d;
};

// What a lane waits for.
enum Stop : unsigned { AT_SHUFFLE = 1, AT_BARRIER = 2, AT_END = 4, AT_MATRIX = 8 };

// A thread of a block. The fibers of a warp are neighbours in one array.
struct alignas(64) Fiber {
    void *stack, *frame, *resume;
    Fiber *next; // The warp's next lane, or after its last one the scheduler.
    Fiber *first_lane;
    Index index;
    // A lane may offer its next value before another has taken its last, so shuffles alternate.
    float offered[2];
    unsigned char lane, lanes, shuffles;
};

// Saves the running fiber, whose address is in r15, and resumes its `next`. r14 gathers the
// `Stop` of each lane that has run since the scheduler did.
#define SWITCH_TO_NEXT_FIBER                                                                       \
    "lea 1f(%%rip), %%rax\n"                                                                       \
    "mov %%rsp, (%%r15)\n"                                                                         \
    "mov %%rbp, 8(%%r15)\n"                                                                        \
    "mov %%rax, 16(%%r15)\n"                                                                       \
    "mov 24(%%r15), %%r15\n"                                                                       \
    "mov (%%r15), %%rsp\n"                                                                         \
    "mov 8(%%r15), %%rbp\n"                                                                        \
    "jmp *16(%%r15)\n"                                                                             \
    "1:"
#define CLOBBERED_BY_OTHER_FIBERS                                                                  \
    "rax", "rbx", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "xmm0",      \
        "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",  \
        "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc"

extern "C" {
extern Index blockIdx, blockDim, gridDim;
extern void *const *emulated_arguments;
// The matrix instruction that the running warp has come to, and what each lane has brought to it.
extern MatrixInstruction emulated_instruction;
extern MatrixOperands emulated_operands[];
}
