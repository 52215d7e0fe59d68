// reduce, top_k, rms_norm, layer_norm, softmax and rope.
#include <float.h>

#include "simd.h"

static float row_max(od_row x) {
    vf top = vf_splat(-INFINITY);
    for (int64_t i = 0; i < x.length; i += LANES) {
        top = vf_max(top, row_load_as(x, OD_f32, i, -INFINITY));
    }
    return vf_largest(top);
}

static float row_sum(od_row x) {
    vf sum = vf_zero();
    for (int64_t i = 0; i < x.length; i += LANES) sum = vf_add(sum, row_load(x, i));
    return vf_total(sum);
}

static void reduce_row(const od_task *task, int64_t row) {
    od_row x = row_of(&task->in[0], row);
    store_f32(row_at(&task->out[0], row), task->kind == OPDOCK_KIND_SUM ? row_sum(x) : row_max(x));
}
OD_ROW_KERNEL(reduce, in[0]);

OD_INLINE void rms_norm_as(od_row out, od_row x, od_row weight, float eps, bool dense) {
    vf squares = vf_zero(), others = vf_zero(); // Two sums, so that additions overlap.
    for (int64_t i = 0; i < x.length; i += LANES) {
        vf value = row_get(x, dense, i), sum = vf_fma(value, value, squares);
        squares = others;
        others = sum;
    }
    vf scale = vf_splat(1 / sqrtf(vf_total(vf_add(squares, others)) / (float)x.length + eps));
    for (int64_t i = 0; i < x.length; i += LANES) {
        vf normal = vf_mul(row_get(x, dense, i), scale);
        row_set(out, dense, i, vf_mul(normal, row_get(weight, dense, i)));
    }
}

static void rms_norm_row(const od_task *task, int64_t row) {
    od_row x = row_of(&task->in[0], row), weight = row_of(&task->in[1], 0);
    od_row out = row_of(&task->out[0], row);
    if (is_dense(x) && is_dense(weight) && is_dense(out)) {
        rms_norm_as(out, x, weight, task->eps, true);
    } else {
        rms_norm_as(out, x, weight, task->eps, false);
    }
}
OD_ROW_KERNEL(rms_norm, out[0]);

static void layer_norm_row(const od_task *task, int64_t row) {
    od_row x = row_of(&task->in[0], row), out = row_of(&task->out[0], row);
    od_row weight = row_of(&task->in[1], 0), bias = row_of(&task->in[2], 0);
    float mean = row_sum(x) / (float)x.length;
    vf squares = vf_zero();
    for (int64_t i = 0; i < x.length; i += LANES) {
        vf centred = vf_sub(row_load_as(x, OD_f32, i, mean), vf_splat(mean));
        squares = vf_fma(centred, centred, squares);
    }
    vf scale = vf_splat(1 / sqrtf(vf_total(squares) / (float)x.length + task->eps));
    for (int64_t i = 0; i < x.length; i += LANES) {
        vf normal = vf_mul(vf_sub(row_load(x, i), vf_splat(mean)), scale);
        row_store(out, i, vf_fma(normal, row_load(weight, i), row_load(bias, i)));
    }
}
OD_ROW_KERNEL(layer_norm, out[0]);

static void softmax_row(const od_task *task, int64_t row) {
    od_row x = row_of(&task->in[0], row), out = row_of(&task->out[0], row);
    vf top = vf_splat(fmaxf(row_max(x), -FLT_MAX));
    for (int64_t i = 0; i < x.length; i += LANES) {
        row_store(out, i, vf_exp(vf_sub(row_load(x, i), top)));
    }
    float sum = row_sum(out);
    if (sum == 0) return; // The row is wholly masked.
    for (int64_t i = 0; i < x.length; i += LANES) {
        row_store(out, i, vf_div(row_load(out, i), vf_splat(sum)));
    }
}
OD_ROW_KERNEL(softmax, out[0]);

// Pair i is the elements `step * i` and `step * i + gap`. Both are read before either is written.
OD_INLINE void rotate(od_row out, od_row x, od_row cos, od_row sin, int64_t step, int64_t gap) {
    for (int64_t i = 0; i < cos.length; i++) {
        float a = load_f32(x.data + step * i * x.stride), c = load_f32(cos.data + i * cos.stride);
        float b = load_f32(x.data + (step * i + gap) * x.stride);
        float s = load_f32(sin.data + i * sin.stride);
        store_f32(out.data + step * i * out.stride, a * c - b * s);
        store_f32(out.data + (step * i + gap) * out.stride, a * s + b * c);
    }
}

static void rope_row(const od_task *task, int64_t row) {
    int64_t token = row / task->in[0].shape[2];
    od_row x = row_of(&task->in[0], row), out = row_of(&task->out[0], row);
    od_row cos = row_of(&task->in[1], token), sin = row_of(&task->in[2], token);
    int64_t pairs = cos.length;
    bool adjacent = task->kind == OPDOCK_KIND_ADJACENT;
    if (is_dense(x) && is_dense(out) && is_dense(cos) && is_dense(sin)) {
        // With constant strides, compilers make vectors of these.
        x.stride = out.stride = cos.stride = sin.stride = sizeof(float);
        adjacent ? rotate(out, x, cos, sin, 2, 1) : rotate(out, x, cos, sin, 1, pairs);
    } else {
        rotate(out, x, cos, sin, adjacent ? 2 : 1, adjacent ? 1 : pairs);
    }
    for (int64_t i = 2 * pairs; i < x.length; i++) {
        store_f32(out.data + i * out.stride, load_f32(x.data + i * x.stride));
    }
}
OD_ROW_KERNEL(rope, out[0]);

// top_k keeps its best so far in the two output rows, as a heap with the worst at the root.
typedef struct {
    float value;
    int32_t index;
} entry;

typedef struct {
    od_row values, indices;
} heap;

OD_INLINE bool worse(entry a, entry b) {
    return a.value < b.value || (a.value == b.value && a.index > b.index);
}

OD_INLINE entry heap_get(const heap *h, int64_t at) {
    return (entry){load_f32(h->values.data + at * h->values.stride),
                   load_i32(h->indices.data + at * h->indices.stride)};
}

OD_INLINE void heap_set(const heap *h, int64_t at, entry e) {
    store_f32(h->values.data + at * h->values.stride, e.value);
    store_i32(h->indices.data + at * h->indices.stride, e.index);
}

// Puts `e` at `at` or below it, within the first `size` places.
static void sink(const heap *h, int64_t size, int64_t at, entry e) {
    for (int64_t child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && worse(heap_get(h, child + 1), heap_get(h, child));
        if (!worse(heap_get(h, child), e)) break;
        heap_set(h, at, heap_get(h, child));
    }
    heap_set(h, at, e);
}

OD_INLINE entry candidate(od_row x, int64_t at) {
    float value = load_f32(x.data + at * x.stride);
    return (entry){isnan(value) ? -INFINITY : value, (int32_t)at};
}

static void top_k_row(const od_task *task, int64_t row) {
    od_row x = row_of(&task->in[0], row);
    heap best = {row_of(&task->out[0], row), row_of(&task->out[1], row)};
    int64_t k = best.values.length;
    for (int64_t i = k - 1; i >= 0; i--) sink(&best, k, i, candidate(x, i));
    for (int64_t i = k; i < x.length; i++) {
        if (worse(heap_get(&best, 0), candidate(x, i))) sink(&best, k, 0, candidate(x, i));
    }
    for (int64_t size = k - 1; size > 0; size--) {
        entry last = heap_get(&best, size);
        heap_set(&best, size, heap_get(&best, 0));
        sink(&best, size, 0, last);
    }
}
OD_ROW_KERNEL(top_k, in[0]);
