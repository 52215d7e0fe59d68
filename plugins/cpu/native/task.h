// A task, which is what a kernel is given, and the helpers that all kernels share.
//
// Batch invariance is a rule for every kernel: the operations behind one output, and their order,
// depend on that output's own inputs alone. How work is cut into chunks and tiles never shows.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "opdock.h"
#include "opdock_types.h"

#if defined(OD_FOR_TESTS) // Emulated or sanitized, it only has to be right and to compile quickly.
#define OD_INLINE static inline
#define OD_OUTLINE static
#define OD_UNROLL
#define OD_KEEP_LOOP
#define OD_KEEP_SCALAR(x)
#elif defined(_MSC_VER)
#define OD_INLINE static __forceinline
#define OD_OUTLINE static __declspec(noinline)
#define OD_UNROLL
#define OD_KEEP_LOOP
#define OD_KEEP_SCALAR(x)
#else
#define OD_INLINE static inline __attribute__((always_inline))
#define OD_OUTLINE static __attribute__((noinline))
#define OD_UNROLL _Pragma("GCC unroll 16")
// A short loop that is unrolled first is no longer turned into vector instructions.
#define OD_KEEP_LOOP _Pragma("GCC unroll 1")
// A loop of table lookups is slower when the compiler builds vectors of their results.
#define OD_KEEP_SCALAR(x) __asm__("" : "+r"(x))
#endif

// The block types that have kernels, and the kernels: those of the ops, and then their helpers.
// clang-format off
#define OD_BLOCK_TYPES(X)                                                                          \
    X(q8_0) X(q4_0) X(q4_1) X(q5_0) X(q5_1) X(iq4_nl) X(mxfp4) X(q2_k) X(q3_k) X(q4_k) X(q5_k)     \
    X(q6_k) X(iq4_xs) X(tq1_0) X(tq2_0) X(nvfp4)
#define OD_CODEBOOK_TYPES(X) X(iq1_s) X(iq1_m) X(iq2_xxs) X(iq2_xs) X(iq2_s) X(iq3_xxs) X(iq3_s)
#define OD_KERNELS(X)                                                                              \
    X(copy) X(gather_rows) X(scatter_rows) X(unary) X(binary) X(where) X(reduce) X(matmul)         \
    X(top_k) X(rms_norm) X(layer_norm) X(softmax) X(glu) X(rope) X(attention) X(matmul_experts)    \
    X(causal_conv1d) X(gated_delta) X(quantize) X(route) X(attend_tiles) X(pack)
// clang-format on

// An operand, padded to four axes with leading ones. Strides count bytes, and in a block type the
// last is from block to block.
typedef struct {
    char *data;
    int64_t shape[4], stride[4];
    int32_t type;
    int32_t packed; // Whether it is in panels (see panels.h), where strides mean nothing.
} od_view;

// Segments of [1, rows, heads, width]. All but the last have the first one's rows.
typedef struct {
    const od_view *segments;
    int64_t count;
} od_table;

typedef struct od_task od_task;

typedef struct {
    // The number of independent chunks. At least one.
    int64_t (*chunks)(const od_task *task);
    // The bytes of scratch for each thread. May be null.
    int64_t (*scratch)(const od_task *task);
    // The bytes that its preludes write for it. Those are kernels that run first, such as
    // `quantize`. May be null.
    int64_t (*prepared)(const od_task *task);
    // How many times it runs, each after its preludes. Null means once.
    int64_t (*rounds)(const od_task *task);
    void (*run)(const od_task *task, int64_t chunk, char *scratch);
} od_kernel;

struct od_task {
    const od_kernel *kernel;
    od_table tables[2];
    od_view in[6], out[2];
    char *scratch;  // `scratch_bytes` for each thread.
    char *prepared; // `prepared_bytes`: what its preludes write, in their order.
    int64_t scratch_bytes, prepared_bytes, chunks, rounds; // From the kernel.
    int32_t round, threads;
    int32_t barrier; // Wait for all earlier tasks.
    int32_t kind;    // An opdock_kind.
    int32_t page_size;
    float eps, scale, softcap;
};

#define OD_DECLARE(name) extern const od_kernel od_##name;
OD_KERNELS(OD_DECLARE)

// A few chunks for each thread even out their loads.
enum { CACHE_LINE = 64, CHUNKS_PER_THREAD = 4 };

OD_INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
OD_INLINE int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
OD_INLINE int64_t clamp64(int64_t x, int64_t low, int64_t high) {
    return max64(low, min64(x, high));
}
OD_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
OD_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

typedef struct {
    int64_t start, stop;
} od_range;

// Part `index` of `total` items cut into `parts` that differ by at most one.
OD_INLINE od_range share_of(int64_t total, int64_t parts, int64_t index) {
    int64_t each = total / parts, spare = total % parts;
    int64_t start = index * each + min64(index, spare);
    return (od_range){start, start + each + (index < spare)};
}

// As share_of, but each part is smaller than the one before, so that threads finish together.
OD_INLINE od_range tapered_share(int64_t total, int64_t parts, int64_t index) {
    double spare = (double)(total - parts) / (double)(parts * parts);
    int64_t left = parts - index, later = left - 1;
    return (od_range){index ? total - left - (int64_t)(spare * (double)(left * left)) : 0,
                      total - later - (int64_t)(spare * (double)(later * later))};
}

// A view's rows are its first three axes, flattened.
OD_INLINE int64_t row_count(const od_view *v) { return v->shape[0] * v->shape[1] * v->shape[2]; }

OD_INLINE char *row_at(const od_view *v, int64_t row) {
    if (row < v->shape[2]) return v->data + row * v->stride[2];
    int64_t outer = row / v->shape[2];
    return v->data + outer / v->shape[1] * v->stride[0] + outer % v->shape[1] * v->stride[1] +
           row % v->shape[2] * v->stride[2];
}

// Enough elements to be worth handing to another core.
enum { CHUNK_ELEMENTS = 8192 };

OD_INLINE int64_t row_chunks(const od_view *v) {
    return clamp64(row_count(v) * v->shape[3] / CHUNK_ELEMENTS, 1, row_count(v));
}

// Defines the kernel `od_name`, which calls `name_row(task, row)` for each row of `view`.
#define OD_ROW_KERNEL(name, view)                                                                  \
    static int64_t name##_chunks(const od_task *task) { return row_chunks(&task->view); }          \
    static void name##_run(const od_task *task, int64_t chunk, char *scratch) {                    \
        od_range rows = share_of(row_count(&task->view), task->chunks, chunk);                     \
        (void)scratch;                                                                             \
        for (int64_t row = rows.start; row < rows.stop; row++) name##_row(task, row);              \
    }                                                                                              \
    const od_kernel od_##name = {.chunks = name##_chunks, .run = name##_run}

// The segment that holds row `*id`, which becomes an index within it. Null if out of range.
OD_INLINE const od_view *table_segment(const od_table *table, int64_t *id) {
    int64_t rows = table->segments[0].shape[1];
    if (*id < 0 || rows == 0 || *id / rows >= table->count) return NULL;
    const od_view *segment = &table->segments[*id / rows];
    *id %= rows;
    return *id < segment->shape[1] ? segment : NULL;
}
