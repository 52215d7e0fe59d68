// Prints the bytes read, the f32 operations and the int8 operations per second of N threads.
#include <immintrin.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#ifndef __AVX2__
#error "the limits are measured with AVX2 or AVX-512"
#endif

enum { BYTES = 256 << 20, STREAMS = 4, LOOPS = 1 << 24, SUMS = 12, TRIES = 7, MAX_THREADS = 256 };

#define EACH_SUM _Pragma("GCC unroll 16") for (int i = 0; i < SUMS; i++)
#define KEEP(vector) __asm__ volatile("" : "+x"(vector))

static void *read_memory(void *memory) {
    const long each = BYTES / STREAMS / sizeof(__m256i);
    const __m256i *p = memory;
    __m256i sum = {0};
    for (long at = 0; at < each; at++)
        sum ^= p[at] ^ p[at + each] ^ p[at + 2 * each] ^ p[at + 3 * each];
    KEEP(sum);
    return NULL;
}

#ifdef __AVX512VNNI__
typedef __m512 floats;
typedef __m512i integers;
#define MULTIPLY_ADD(sum, x) _mm512_fmadd_ps(x, x, sum)
#define DOT_ADD(sum, x) _mm512_dpbusd_epi32(sum, x, x)
#else
typedef __m256 floats;
typedef __m256i integers;
#define MULTIPLY_ADD(sum, x) _mm256_fmadd_ps(x, x, sum)
// Sums of 16 bits are enough for weights of four. Those of eight take twice the instructions.
#define DOT_ADD(sum, x) _mm256_add_epi16(sum, _mm256_maddubs_epi16(x, x))
#endif

static void *multiply_f32(void *unused) {
    floats sums[SUMS] = {0}, x = sums[0] + 1e-3f;
    for (long loop = 0; loop < LOOPS; loop++) EACH_SUM {
            sums[i] = MULTIPLY_ADD(sums[i], x);
            KEEP(sums[i]);
        }
    return unused;
}

static void *multiply_int8(void *unused) {
    integers sums[SUMS] = {0}, x = sums[0] + 3;
    for (long loop = 0; loop < LOOPS; loop++) EACH_SUM {
            KEEP(x);
            sums[i] = DOT_ADD(sums[i], x);
            KEEP(sums[i]);
        }
    return unused;
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static void print_best(void *(*work)(void *), double amount, char *memory, int threads) {
    double least = 1e9;
    for (int try = 0; try < TRIES; try++) {
        pthread_t all[MAX_THREADS];
        double began = now();
        for (long i = 0; i < threads; i++) pthread_create(&all[i], NULL, work, memory + i * BYTES);
        for (long i = 0; i < threads; i++) pthread_join(all[i], NULL);
        if (now() - began < least) least = now() - began;
    }
    printf("%g\n", amount * threads / least);
}

int main(int count, char **arguments) {
    int threads = count == 2 ? atoi(arguments[1]) : 0;
    if (threads < 1 || threads > MAX_THREADS) return 2;
    size_t size = (size_t)threads * BYTES;
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return 1;
    madvise(memory, size, MADV_HUGEPAGE);
    memset(memory, 1, size);
    print_best(read_memory, BYTES, memory, threads);
    print_best(multiply_f32, 2.0 * sizeof(floats) / sizeof(float) * SUMS * LOOPS, memory, threads);
    print_best(multiply_int8, 2.0 * sizeof(integers) * SUMS * LOOPS, memory, threads);
}
