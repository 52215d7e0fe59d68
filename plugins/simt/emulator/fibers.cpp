// Runs each thread of a block as a fiber. One warp goes all the way to the next barrier before
// another starts, in either order, so that a missing barrier changes the result.

#include "fibers.h"
#include "gpu.h"

#include <cstring>
#include <sys/mman.h>

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr unsigned MAX_WARP = 64;
// Not a multiple of the page size, so that the stacks' tops fall in different cache sets.
constexpr size_t STACK_BYTES = (64 << 10) + 320;

enum Stop : unsigned { AT_SHUFFLE = 1, AT_BARRIER = 2, AT_END = 4, AT_MATRIX = 8 };

struct Fiber {
    void *stack, *frame, *resume;
    Index index;
};

Fiber fibers[MAX_THREADS], scheduler, *current, *warp_start, *warp_end;
unsigned stops; // Where the lanes that have run in this round have stopped.
// A lane may offer its next value before another has taken its last, so rounds alternate.
float offered[2][MAX_WARP];
unsigned round;
// What each lane has brought to a matrix instruction, and from where in the kernel.
MatrixOperands matrix_operands[MAX_WARP];
const void *matrix_callers[MAX_WARP];
MatrixInstruction matrix_instruction;
const char *matrix_fault;
bool matrix_units_wrong;
const Kernel *running;
void *const *running_arguments;

// `swapcontext` would make a system call, and be fifty times slower.
inline __attribute__((always_inline)) void jump(Fiber *from, Fiber *to) {
    current = to;
    threadIdx = to->index;
    asm volatile("lea 1f(%%rip), %%rax\n"
                 "mov %%rsp, (%0)\n"
                 "mov %%rbp, 8(%0)\n"
                 "mov %%rax, 16(%0)\n"
                 "mov (%1), %%rsp\n"
                 "mov 8(%1), %%rbp\n"
                 "jmp *16(%1)\n"
                 "1:"
                 : "+D"(from), "+S"(to)
                 :
                 : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
                   "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",
                   "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

inline __attribute__((always_inline)) void pause_at(Stop stop) {
    stops |= stop;
    jump(current, current + 1 < warp_end ? current + 1 : &scheduler);
}

[[noreturn]] void thread_main() {
    for (;;) {
        running->call(running_arguments);
        pause_at(AT_END);
    }
}

const char *finish_matrix() {
    if (unsigned(warp_end - warp_start) < running->warp)
        return "a part of a warp reached a matrix instruction";
    for (unsigned lane = 1; lane < running->warp; lane++)
        if (matrix_callers[lane] != matrix_callers[0])
            return "the lanes of a warp reached different matrix instructions";
    return run_matrix(matrix_instruction, matrix_operands, matrix_units_wrong);
}

// Gives the places at which its lanes stopped, which must be one.
unsigned run_warp(Fiber *start, Fiber *end) {
    warp_start = start, warp_end = end;
    do {
        stops = 0;
        jump(&scheduler, start);
        round ^= 1;
        if (stops == AT_MATRIX) matrix_fault = finish_matrix();
    } while (stops == AT_SHUFFLE || (stops == AT_MATRIX && !matrix_fault));
    return stops;
}

const char *run_block(unsigned threads, bool backwards) {
    const unsigned width = running->warp, warps = (threads + width - 1) / width;
    if (running->shared) memset(running->shared, 0xff, running->shared_end - running->shared);
    for (;;) {
        unsigned all = 0;
        for (unsigned i = 0; i < warps; i++) {
            const unsigned first = (backwards ? warps - 1 - i : i) * width;
            all |= run_warp(fibers + first,
                            fibers + (first + width < threads ? first + width : threads));
            if (matrix_fault) return matrix_fault;
        }
        if (all == AT_END) return nullptr;
        if (all & AT_MATRIX) return "only some lanes of a warp reached a matrix instruction";
        if (all & AT_SHUFFLE) return "only some lanes of a warp reached a shuffle";
        if (all != AT_BARRIER) return "only some threads of a block reached a barrier";
    }
}

} // namespace

void emulated_barrier() { pause_at(AT_BARRIER); }

float emulated_shuffle(float value, unsigned gap) {
    offered[round][current - warp_start] = value;
    pause_at(AT_SHUFFLE);
    const unsigned lane = current - warp_start, other = lane ^ gap;
    return offered[round ^ 1][warp_start + other < warp_end ? other : lane];
}

void emulated_matrix(MatrixInstruction instruction, const MatrixOperands &operands) {
    matrix_instruction = instruction;
    matrix_operands[current - warp_start] = operands;
    matrix_callers[current - warp_start] = __builtin_return_address(0);
    pause_at(AT_MATRIX);
}

const char *run_grid(const Kernel &kernel, Index grid, Index block, void *const *arguments) {
    static char *const stacks =
        static_cast<char *>(mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    static unsigned launches;
    const unsigned threads = block.x * block.y * block.z;
    for (unsigned i = 0; i < threads; i++) {
        // A function starts with a return address on its stack.
        fibers[i] = {stacks + (i + 1) * STACK_BYTES - sizeof(void *),
                     nullptr,
                     reinterpret_cast<void *>(thread_main),
                     {i % block.x, i / block.x % block.y, i / block.x / block.y}};
    }
    running = &kernel, running_arguments = arguments, gridDim = grid, blockDim = block;
    matrix_fault = nullptr, matrix_units_wrong = has_fault("matrix-wrong");
    unsigned turn = launches++;
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++)
                if (const char *fault = run_block(threads, turn++ % 2)) return fault;
    return nullptr;
}
