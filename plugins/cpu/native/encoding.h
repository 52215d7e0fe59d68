// Encodes steps as tasks. A step's workspace holds what its preludes write, and then each thread's
// scratch.
#pragma once

#include "task.h"

typedef struct {
    od_task *tasks;
    int64_t count, capacity;
    int64_t *starts;   // The index of each step's first task, and then `count`.
    od_view *segments; // Those of all the tasks' tables.
} od_tasks;

// The kernel of an opdock_op, or null.
const od_kernel *od_kernel_of(int32_t op);

// Whether it is a matmul with block weights, whose activations are quantized first.
bool od_uses_int8(const opdock_step *step);

// The bytes of workspace that a step needs, or -1 if memory ran out.
int64_t od_workspace(const opdock_step *step, int32_t threads);

// False if memory ran out. Either way, `encoded` must be freed.
bool od_encode(od_tasks *encoded, opdock_steps steps, size_t count, int32_t threads);
void od_free_tasks(od_tasks *encoded);

od_task od_pack_task(const void *data, const opdock_view *target, int32_t threads);
