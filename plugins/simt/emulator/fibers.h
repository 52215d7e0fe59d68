#pragma once

#include "module.h"

constexpr unsigned MAX_THREADS = 1024;

// Carries out an instruction for a whole warp. It gives null, or else what the kernel did wrong.
const char *run_matrix(MatrixInstruction which, const MatrixOperands *lanes, bool faulty);

// Runs a whole grid. It gives null, or else what the kernel did wrong.
const char *run_grid(const Kernel &kernel, Index grid, Index block, void *const *arguments);
