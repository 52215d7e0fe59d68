// The thread pool. A program runs as waves: the tasks from one barrier to the next.
//
// Each chunk is a ticket that any thread may claim, and whoever finishes a wave's last one opens
// the next wave. No thread ever waits for another to arrive, so one that has lost its core holds up
// nothing but the chunk in its hands. Tickets count on from run to run.
#include "pool.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "os_threads.h"

// An idle worker spins for a few milliseconds, which spans the gap between two decode steps.
enum { SPINS_PER_YIELD = 128, YIELDS_BEFORE_SLEEP = 1024 };

typedef struct {
    od_pool *pool;
    os_thread thread;
    int index;
} worker;

struct od_pool {
    _Atomic int64_t claimed, opened, finished;
    // Written only by the thread that opens a wave, and read only by those that hold its tickets.
    const od_task *wave, *next_wave, *end;
    int64_t wave_ticket;
    atomic_bool running, stopping;
    atomic_int sleepers;
    os_gate gate;
    int worker_count;
    worker workers[];
};

static void wake_all(od_pool *pool) {
    gate_lock(&pool->gate);
    gate_open(&pool->gate);
    gate_unlock(&pool->gate);
}

static void open_wave(od_pool *pool) {
    if (pool->next_wave == pool->end) {
        pool->running = false;
        return;
    }
    int64_t chunks = 0;
    pool->wave = pool->next_wave;
    pool->wave_ticket = pool->opened;
    do {
        chunks += pool->next_wave++->chunks;
    } while (pool->next_wave != pool->end && !pool->next_wave->barrier);
    pool->opened += chunks;
    if (chunks > 1 && pool->sleepers) wake_all(pool);
}

// Runs chunks for as long as there are some to claim, and says whether there was any.
static bool work(od_pool *pool, int thread) {
    bool worked = false;
    for (int64_t ticket = pool->claimed; ticket < pool->opened;) {
        if (!atomic_compare_exchange_weak(&pool->claimed, &ticket, ticket + 1)) continue;
        const od_task *task = pool->wave;
        int64_t chunk = ticket - pool->wave_ticket, wave_end = pool->opened;
        while (chunk >= task->chunks) chunk -= task++->chunks;
        char *scratch = task->scratch ? task->scratch + thread * task->scratch_bytes : NULL;
        task->kernel->run(task, chunk, scratch);
        if (++pool->finished == wave_end) open_wave(pool);
        ticket = pool->claimed;
        worked = true;
    }
    return worked;
}

static void idle(int64_t spins) {
    if (spins % SPINS_PER_YIELD) {
        os_relax();
    } else {
        os_yield();
    }
}

static void sleep_until_needed(od_pool *pool) {
    gate_lock(&pool->gate);
    pool->sleepers++;
    if (pool->claimed >= pool->opened && !pool->stopping) gate_wait(&pool->gate);
    pool->sleepers--;
    gate_unlock(&pool->gate);
}

OS_THREAD_MAIN(worker_main, argument) {
    worker *self = argument;
    for (int64_t spins = 0; !self->pool->stopping;) {
        if (work(self->pool, self->index)) {
            spins = 0;
        } else if (++spins < SPINS_PER_YIELD * YIELDS_BEFORE_SLEEP) {
            idle(spins);
        } else {
            sleep_until_needed(self->pool);
            spins = 0;
        }
    }
    return 0;
}

void od_pool_close(od_pool *pool) {
    pool->stopping = true;
    wake_all(pool);
    for (int i = 0; i < pool->worker_count; i++) os_join(pool->workers[i].thread);
    gate_destroy(&pool->gate);
    free(pool);
}

od_pool *od_pool_open(int32_t threads) {
    od_pool *pool = calloc(1, sizeof(od_pool) + (size_t)threads * sizeof(worker));
    if (!pool) return NULL;
    gate_init(&pool->gate);
    for (; pool->worker_count < threads - 1; pool->worker_count++) {
        worker *w = &pool->workers[pool->worker_count];
        *w = (worker){.pool = pool, .index = pool->worker_count + 1};
        if (!os_start(&w->thread, worker_main, w)) {
            od_pool_close(pool);
            return NULL;
        }
    }
    return pool;
}

void od_run(od_pool *pool, const od_task *tasks, int64_t count) {
    pool->next_wave = tasks;
    pool->end = tasks + count;
    pool->running = true;
    open_wave(pool);
    for (int64_t spins = 0; pool->running;) {
        if (work(pool, 0)) {
            spins = 0;
        } else {
            idle(++spins);
        }
    }
}
