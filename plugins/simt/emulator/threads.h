// A kernel's side of the fibers. Each switch is inlined, since a return after one would be
// mispredicted, which costs more than most threads' own work.
#pragma once

#include "module.h"

#define EMULATED_INLINE static inline __attribute__((always_inline))

register Fiber *emulated_fiber asm("r15");
register unsigned emulated_stops asm("r14");
#define threadIdx (emulated_fiber->index)

// Returns once every lane of the warp has paused, or with `AT_BARRIER` every thread of the block.
EMULATED_INLINE void emulated_pause(Stop stop) {
    emulated_stops |= stop;
    asm volatile(SWITCH_TO_NEXT_FIBER
                 : "+r"(emulated_fiber), "+r"(emulated_stops)
                 :
                 : CLOBBERED_BY_OTHER_FIBERS);
}

EMULATED_INLINE void emulated_barrier() { emulated_pause(AT_BARRIER); }

// Gives the `value` of the lane whose number is the caller's xor `gap`.
EMULATED_INLINE float emulated_shuffle(float value, unsigned gap) {
    const unsigned turn = emulated_fiber->shuffles ^= 1;
    emulated_fiber->offered[turn] = value;
    emulated_pause(AT_SHUFFLE);
    const unsigned other = emulated_fiber->lane ^ gap;
    return other < emulated_fiber->lanes ? emulated_fiber->first_lane[other].offered[turn] : value;
}

// Returns once the whole warp has come to this instruction, and it is done.
EMULATED_INLINE void emulated_matrix(MatrixInstruction instruction, MatrixOperands operands) {
    emulated_instruction = instruction;
    emulated_operands[emulated_fiber->lane] = operands;
    emulated_pause(AT_MATRIX);
}
