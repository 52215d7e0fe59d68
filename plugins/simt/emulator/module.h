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
    void (*call)(void *const *arguments);
    const Parameter *parameters;
    unsigned count;
    unsigned warp;
    char *shared, *shared_end;
};

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
void emulated_barrier();
// Gives the `value` of the lane whose number is the caller's xor `gap`.
float emulated_shuffle(float value, unsigned gap);
}
