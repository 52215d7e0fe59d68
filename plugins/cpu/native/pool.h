// The thread pool, which runs tasks.
#pragma once

#include "task.h"

typedef struct od_pool od_pool;

// A pool of `threads`, of which the caller of od_run is one. Null if they cannot be started.
od_pool *od_pool_open(int32_t threads);
void od_pool_close(od_pool *pool);

// Runs prepared tasks to the end. Calls on one pool must not overlap.
void od_run(od_pool *pool, const od_task *tasks, int64_t count);
