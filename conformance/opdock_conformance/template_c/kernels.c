// opdock's primitives. opdock.h defines each op, and gives the order of its operands.
#include "kernels.h"

#include <stdlib.h>

#include "rows.h"

static void copy_row(row to, row from) {
    for (int64_t i = 0; i < to.length; i++) set(to, i, get(from, i));
}

static void copy(const opdock_step *step) {
    const opdock_view *x = step->inputs[0], *out = step->outputs[0];
    for (int64_t r = 0; r < row_count(out); r++) copy_row(row_of(out, r), row_of(x, r));
}

// ---- Tables. An entry of one is [C] or [H, C], and so has one row for each head. ----------------

static int64_t head_count(const opdock_view *view) { return view->rank == 3 ? view->shape[1] : 1; }

// Finds a head of entry `id`, and says whether the table has that entry.
static bool find(const opdock_table *table, int64_t id, int64_t head, row *found) {
    int64_t each = table->segments[0]->shape[0];
    if (id < 0 || each == 0 || (size_t)(id / each) >= table->segment_count) return false;
    const opdock_view *segment = table->segments[id / each];
    if (id % each >= segment->shape[0]) return false;
    *found = row_of(segment, id % each * head_count(segment) + head);
    return true;
}

static void gather_rows(const opdock_step *step) {
    const opdock_view *out = step->outputs[0];
    row ids = row_of(step->inputs[0], 0), from;
    for (int64_t r = 0, heads = head_count(out); r < row_count(out); r++) {
        row to = row_of(out, r);
        bool exists = find(step->tables[0], (int64_t)get(ids, r / heads), r % heads, &from);
        for (int64_t i = 0; i < to.length; i++) set(to, i, exists ? get(from, i) : 0);
    }
}

static void scatter_rows(const opdock_step *step) {
    const opdock_view *rows = step->inputs[1];
    row ids = row_of(step->inputs[0], 0), to;
    for (int64_t r = 0, heads = head_count(rows); r < row_count(rows); r++) {
        if (find(step->tables[0], (int64_t)get(ids, r / heads), r % heads, &to)) {
            copy_row(to, row_of(rows, r));
        }
    }
}

// ---- Elementwise ops. The output may be an input, so each element is read and then written. -----

static float apply(int32_t kind, float x) {
    switch (kind) {
    case OPDOCK_KIND_NEG: return -x;
    case OPDOCK_KIND_ABS: return fabsf(x);
    case OPDOCK_KIND_RELU: return x > 0 ? x : 0;
    case OPDOCK_KIND_SQRT: return sqrtf(x);
    case OPDOCK_KIND_RSQRT: return 1 / sqrtf(x);
    case OPDOCK_KIND_EXP: return expf(x);
    case OPDOCK_KIND_LOG: return logf(x);
    case OPDOCK_KIND_TANH: return tanhf(x);
    case OPDOCK_KIND_SIGMOID: return 1 / (1 + expf(-x));
    case OPDOCK_KIND_SILU: return x / (1 + expf(-x));
    case OPDOCK_KIND_GELU: return x / 2 * (1 + tanhf(0.7978845608f * (x + 0.044715f * x * x * x)));
    case OPDOCK_KIND_SOFTPLUS: return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
    case OPDOCK_KIND_ERF: return erff(x);
    default: return NAN; // opdock sends no kind that is newer than opdock.h.
    }
}

static void unary(const opdock_step *step) {
    for (int64_t r = 0; r < row_count(step->outputs[0]); r++) {
        row x = row_of(step->inputs[0], r), out = row_of(step->outputs[0], r);
        for (int64_t i = 0; i < out.length; i++) {
            set(out, i, apply(step->attrs->kind, (float)get(x, i)));
        }
    }
}

static double wrapped(int64_t x) { return (int32_t)(uint32_t)x; }

static double combine(int32_t kind, double a, double b, bool integers) {
    switch (kind) {
    case OPDOCK_KIND_ADD: return integers ? wrapped((int64_t)a + (int64_t)b) : a + b;
    case OPDOCK_KIND_SUB: return integers ? wrapped((int64_t)a - (int64_t)b) : a - b;
    case OPDOCK_KIND_MUL: return integers ? wrapped((int64_t)a * (int64_t)b) : a * b;
    case OPDOCK_KIND_DIV: return a / b;
    case OPDOCK_KIND_MAX: return a > b ? a : b;
    case OPDOCK_KIND_MIN: return a < b ? a : b;
    case OPDOCK_KIND_EQ: return a == b;
    case OPDOCK_KIND_LT: return a < b;
    case OPDOCK_KIND_LE: return a <= b;
    default: return NAN;
    }
}

static void binary(const opdock_step *step) {
    for (int64_t r = 0; r < row_count(step->outputs[0]); r++) {
        row a = row_of(step->inputs[0], r), b = row_of(step->inputs[1], r);
        row out = row_of(step->outputs[0], r);
        for (int64_t i = 0; i < out.length; i++) {
            set(out, i,
                combine(step->attrs->kind, get(a, i), get(b, i), a.type == OPDOCK_TYPE_I32));
        }
    }
}

static void where(const opdock_step *step) {
    for (int64_t r = 0; r < row_count(step->outputs[0]); r++) {
        row condition = row_of(step->inputs[0], r), out = row_of(step->outputs[0], r);
        row a = row_of(step->inputs[1], r), b = row_of(step->inputs[2], r);
        for (int64_t i = 0; i < out.length; i++) set(out, i, get(get(condition, i) ? a : b, i));
    }
}

// ---- Ops along the last axis --------------------------------------------------------------------

static void reduce(const opdock_step *step) {
    bool is_sum = step->attrs->kind == OPDOCK_KIND_SUM;
    for (int64_t r = 0; r < row_count(step->outputs[0]); r++) {
        row x = row_of(step->inputs[0], r);
        double result = is_sum ? 0 : -INFINITY;
        for (int64_t i = 0; i < x.length; i++) {
            result = is_sum ? result + get(x, i) : fmax(result, get(x, i));
        }
        set(row_of(step->outputs[0], r), 0, result);
    }
}

enum { LANES = 16 };

// It keeps several sums apart, so that the compiler may make them one vector.
static float dot(const float *a, const float *b, int64_t length) {
    float sums[LANES] = {0}, total = 0;
    int64_t i = 0;
    for (; i + LANES <= length; i += LANES) {
        for (int lane = 0; lane < LANES; lane++) sums[lane] += a[i + lane] * b[i + lane];
    }
    for (; i < length; i++) total += a[i] * b[i];
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    return total;
}

// A row as dense floats: its own memory if it is that already, or else a copy in `space`.
static const float *as_floats(row r, float *space) {
    if (r.type == OPDOCK_TYPE_F32 && r.stride == sizeof(float)) return (const float *)r.data;
    for (int64_t i = 0; i < r.length; i++) space[i] = (float)get(r, i);
    return space;
}

// A row of each operand. It is never 0, since the step would then have no workspace.
static int64_t matmul_workspace(const opdock_step *step) {
    const opdock_view *a = step->inputs[0];
    return 2 * (a->shape[a->rank - 1] + 1) * (int64_t)sizeof(float);
}

static void matmul(const opdock_step *step) {
    const opdock_view *a = step->inputs[0], *b = step->inputs[1], *out = step->outputs[0];
    int64_t m = a->shape[a->rank - 2], n = b->shape[b->rank - 2], k = a->shape[a->rank - 1];
    float *space = (float *)data_of(step->workspace);
    // Each row of `b` is read once, for all the rows of `a` in its batch.
    for (int64_t r = 0; r < row_count(b); r++) {
        const float *weights = as_floats(row_of(b, r), space);
        for (int64_t first = r / n * m, i = first; i < first + m; i++) {
            set(row_of(out, i), r % n, dot(as_floats(row_of(a, i), space + k), weights, k));
        }
    }
}

typedef struct {
    float value;
    int32_t index;
} candidate;

static int by_rank(const void *first, const void *second) {
    const candidate *a = first, *b = second;
    if (a->value != b->value) return a->value > b->value ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

static int64_t top_k_workspace(const opdock_step *step) {
    const opdock_view *x = step->inputs[0];
    return x->shape[x->rank - 1] * (int64_t)sizeof(candidate);
}

static void top_k(const opdock_step *step) {
    candidate *candidates = (candidate *)data_of(step->workspace);
    for (int64_t r = 0; r < row_count(step->inputs[0]); r++) {
        row x = row_of(step->inputs[0], r);
        for (int64_t i = 0; i < x.length; i++) {
            candidates[i] =
                (candidate){isnan(get(x, i)) ? -INFINITY : (float)get(x, i), (int32_t)i};
        }
        qsort(candidates, (size_t)x.length, sizeof *candidates, by_rank);
        row values = row_of(step->outputs[0], r), indices = row_of(step->outputs[1], r);
        for (int64_t i = 0; i < step->attrs->k; i++) {
            set(values, i, candidates[i].value);
            set(indices, i, candidates[i].index);
        }
    }
}

const kernel KERNELS[OPDOCK_OP_COUNT] = {
    [OPDOCK_OP_COPY] = {.run = copy},
    [OPDOCK_OP_GATHER_ROWS] = {.run = gather_rows},
    [OPDOCK_OP_SCATTER_ROWS] = {.run = scatter_rows},
    [OPDOCK_OP_UNARY] = {.run = unary},
    [OPDOCK_OP_BINARY] = {.run = binary},
    [OPDOCK_OP_WHERE] = {.run = where},
    [OPDOCK_OP_REDUCE] = {.run = reduce},
    [OPDOCK_OP_MATMUL] = {.run = matmul, .workspace = matmul_workspace},
    [OPDOCK_OP_TOP_K] = {.run = top_k, .workspace = top_k_workspace},
};
