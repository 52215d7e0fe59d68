// Runs each thread of a block as a fiber. One warp goes all the way to the next barrier before
// another starts, in either order, so that a missing barrier changes the result.

#include "fibers.h"
#include "gpu.h"

#include <algorithm>
#include <cstring>
#include <sys/mman.h>

constexpr unsigned MAX_WARP = 64;

Index blockIdx, blockDim, gridDim;
void *const *emulated_arguments;
MatrixInstruction emulated_instruction;
MatrixOperands emulated_operands[MAX_WARP];

namespace {

// Not a multiple of the page size, so that the stacks' tops fall in different cache sets.
constexpr size_t STACK_BYTES = (64 << 10) + 704;

Fiber fibers[MAX_THREADS], scheduler;
const char *matrix_fault;
bool matrix_units_wrong;

const char *finish_matrix(const Fiber *first, unsigned width) {
    if (first->lanes < width) return "a part of a warp reached a matrix instruction";
    for (unsigned lane = 1; lane < width; lane++)
        if (first[lane].resume != first->resume)
            return "the lanes of a warp reached different matrix instructions";
    return run_matrix(emulated_instruction, emulated_operands, matrix_units_wrong);
}

// Runs each lane up to its next pause. `swapcontext` would be a hundred times slower.
inline __attribute__((always_inline)) unsigned run_lanes(Fiber *first) {
    scheduler.next = first;
    register Fiber *running asm("r15") = &scheduler;
    register unsigned stops asm("r14") = 0;
    asm volatile(SWITCH_TO_NEXT_FIBER : "+r"(running), "+r"(stops)::CLOBBERED_BY_OTHER_FIBERS);
    return stops;
}

// Gives the places at which its lanes stopped, which must be one.
unsigned run_warp(Fiber *first, unsigned width) {
    for (;;) {
        const unsigned stops = run_lanes(first);
        if (stops == AT_MATRIX && !(matrix_fault = finish_matrix(first, width))) continue;
        if (stops != AT_SHUFFLE) return stops;
    }
}

const char *run_block(const Kernel &kernel, unsigned warps, bool backwards) {
    if (kernel.shared) memset(kernel.shared, 0xff, kernel.shared_end - kernel.shared);
    for (;;) {
        unsigned all = 0;
        for (unsigned i = 0; i < warps; i++) {
            all |= run_warp(fibers + (backwards ? warps - 1 - i : i) * kernel.warp, kernel.warp);
            if (matrix_fault) return matrix_fault;
        }
        if (all == AT_END) return nullptr;
        if (all & AT_MATRIX) return "only some lanes of a warp reached a matrix instruction";
        if (all & AT_SHUFFLE) return "only some lanes of a warp reached a shuffle";
        if (all != AT_BARRIER) return "only some threads of a block reached a barrier";
    }
}

void start_fibers(const Kernel &kernel, Index block, unsigned threads) {
    static char *const stacks =
        static_cast<char *>(mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    for (unsigned i = 0; i < threads; i++) {
        Fiber &fiber = fibers[i] = {};
        // A function starts with a return address on its stack.
        fiber.stack = stacks + (i + 1) * STACK_BYTES - sizeof(void *);
        fiber.resume = reinterpret_cast<void *>(kernel.thread_main);
        fiber.index = {i % block.x, i / block.x % block.y, i / block.x / block.y};
        fiber.lane = i % kernel.warp;
        fiber.lanes = std::min(kernel.warp, threads - (i - fiber.lane));
        fiber.first_lane = &fiber - fiber.lane;
        fiber.next = fiber.lane + 1 < fiber.lanes ? &fiber + 1 : &scheduler;
    }
}

} // namespace

const char *run_grid(const Kernel &kernel, Index grid, Index block, void *const *arguments) {
    static unsigned launches;
    const unsigned threads = block.x * block.y * block.z;
    const unsigned warps = (threads + kernel.warp - 1) / kernel.warp;
    start_fibers(kernel, block, threads);
    emulated_arguments = arguments, gridDim = grid, blockDim = block;
    matrix_fault = nullptr, matrix_units_wrong = has_fault("matrix-wrong");
    unsigned turn = launches++;
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++)
                if (const char *fault = run_block(kernel, warps, turn++ % 2)) return fault;
    return nullptr;
}
