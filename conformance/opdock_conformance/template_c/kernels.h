// The kernels, as the device sees them.
#pragma once

#include "opdock.h"

typedef struct {
    void (*run)(const opdock_step *step);
    // Optional: the bytes of `step->workspace` that it needs. That is null if this gives 0.
    int64_t (*workspace)(const opdock_step *step);
} kernel;

// By opdock_op. An op with no kernel has a null `run`, and is declined.
extern const kernel KERNELS[OPDOCK_OP_COUNT];
