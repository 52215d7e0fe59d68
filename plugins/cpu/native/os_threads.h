// The few thread and clock calls that the device needs, on POSIX and on Windows.
#pragma once

#include "task.h"

#ifdef _WIN32

#include <windows.h>

typedef HANDLE os_thread;
typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE condition;
} os_gate;

#define OS_THREAD_MAIN(name, argument) static DWORD WINAPI name(void *argument)

OD_INLINE bool os_start(os_thread *t, LPTHREAD_START_ROUTINE entry, void *argument) {
    return (*t = CreateThread(NULL, 0, entry, argument, 0, NULL)) != NULL;
}
OD_INLINE void os_join(os_thread t) { WaitForSingleObject(t, INFINITE), CloseHandle(t); }
OD_INLINE int64_t os_process(void) { return GetCurrentProcessId(); }
OD_INLINE void os_yield(void) { SwitchToThread(); }
OD_INLINE void os_relax(void) { YieldProcessor(); }
OD_INLINE double os_seconds(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
}
OD_INLINE void gate_init(os_gate *g) { *g = (os_gate){SRWLOCK_INIT, CONDITION_VARIABLE_INIT}; }
OD_INLINE void gate_destroy(os_gate *g) { (void)g; }
OD_INLINE void gate_lock(os_gate *g) { AcquireSRWLockExclusive(&g->lock); }
OD_INLINE void gate_unlock(os_gate *g) { ReleaseSRWLockExclusive(&g->lock); }
OD_INLINE void gate_open(os_gate *g) { WakeAllConditionVariable(&g->condition); }
OD_INLINE void gate_wait(os_gate *g) {
    SleepConditionVariableSRW(&g->condition, &g->lock, INFINITE, 0);
}

#else

#include <pthread.h>
#include <sched.h>
#include <time.h>
#include <unistd.h>

typedef pthread_t os_thread;
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t condition;
} os_gate;

#define OS_THREAD_MAIN(name, argument) static void *name(void *argument)

OD_INLINE bool os_start(os_thread *t, void *(*entry)(void *), void *argument) {
    return pthread_create(t, NULL, entry, argument) == 0;
}
OD_INLINE void os_join(os_thread t) { pthread_join(t, NULL); }
OD_INLINE int64_t os_process(void) { return getpid(); }
OD_INLINE void os_yield(void) { sched_yield(); }
OD_INLINE void os_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
OD_INLINE double os_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
OD_INLINE void gate_init(os_gate *g) {
    pthread_mutex_init(&g->lock, NULL);
    pthread_cond_init(&g->condition, NULL);
}
OD_INLINE void gate_destroy(os_gate *g) {
    pthread_cond_destroy(&g->condition);
    pthread_mutex_destroy(&g->lock);
}
OD_INLINE void gate_lock(os_gate *g) { pthread_mutex_lock(&g->lock); }
OD_INLINE void gate_unlock(os_gate *g) { pthread_mutex_unlock(&g->lock); }
OD_INLINE void gate_open(os_gate *g) { pthread_cond_broadcast(&g->condition); }
OD_INLINE void gate_wait(os_gate *g) { pthread_cond_wait(&g->condition, &g->lock); }

#endif
