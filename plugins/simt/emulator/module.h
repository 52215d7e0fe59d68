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

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
void emulated_barrier();
// Gives the `value` of the lane whose number is the caller's xor `gap`.
float emulated_shuffle(float value, unsigned gap);
// Returns once the whole warp has come to this instruction, and it is done.
void emulated_matrix(MatrixInstruction instruction, const MatrixOperands &operands);
}
