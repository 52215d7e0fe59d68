// How Python finds kernels, types and kinds.
#include <string.h>

#include "task.h"

#define OD_RETURN_CONSTANT(item)                                                                   \
    if (strcmp(name, #item) == 0) return OD_##item;
#define OD_RETURN_KERNEL(item)                                                                     \
    if (strcmp(name, #item) == 0) return &od_##item;

// The id of a type or the number of a kind, or -1 if no kernel has it.
OD_EXPORT int32_t od_constant(const char *name) {
    OD_TYPES(OD_RETURN_CONSTANT)
    OD_KINDS(OD_RETURN_CONSTANT)
    return -1;
}

OD_EXPORT const od_kernel *od_find_kernel(const char *name) {
    OD_KERNELS(OD_RETURN_KERNEL)
    return NULL;
}

OD_EXPORT int64_t od_task_size(void) { return sizeof(od_task); }

// Fills in the fields that follow from the shapes. It reads no data.
OD_EXPORT void od_prepare(od_task *task) {
    const od_kernel *kernel = task->kernel;
    task->chunks = kernel->chunks(task);
    task->rounds = kernel->rounds ? kernel->rounds(task) : 1;
    task->scratch_bytes = kernel->scratch ? round_up(kernel->scratch(task), CACHE_LINE) : 0;
    task->prepared_bytes = kernel->prepared ? kernel->prepared(task) : 0;
}
