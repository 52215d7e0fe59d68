// unary, binary, where and glu.
#include "simd.h"

static float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

static vf by_lane(float (*function)(float), vf x) {
    float lanes[LANES];
    vf_store(lanes, x);
    for (int i = 0; i < LANES; i++) lanes[i] = function(lanes[i]);
    return vf_load(lanes);
}

// The polynomial in x with these terms, from the highest power down.
OD_INLINE vf horner(const float *terms, int count, vf x) {
    vf sum = vf_splat(terms[0]);
    for (int i = 1; i < count; i++) sum = vf_fma(sum, x, vf_splat(terms[i]));
    return sum;
}

// Abramowitz and Stegun's 7.1.26. Near zero its difference cancels, and Taylor's series is better.
static vf vf_erf(vf x) {
    static const float tail[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f,
                                 0.254829592f};
    static const float taylor[] = {-1 / 1320.f, 1 / 216.f, -1 / 42.f, 1 / 10.f, -1 / 3.f, 1};
    const float stretch = 0.3275911f, two_by_sqrt_pi = 1.128379167f;
    vf one = vf_splat(1), size = vf_abs(x), square = vf_mul(x, x);
    vf t = vf_div(one, vf_fma(size, vf_splat(stretch), one));
    vf rest = vf_mul(vf_mul(t, horner(tail, 5, t)), vf_exp(vf_sub(vf_zero(), square)));
    vf far = vf_if_less(x, vf_zero(), vf_sub(rest, one), vf_sub(one, rest));
    vf small = vf_mul(vf_mul(x, vf_splat(two_by_sqrt_pi)), horner(taylor, 6, square));
    return vf_if_less(size, vf_splat(0.5f), small, far);
}

OD_INLINE vf apply(int kind, vf x) {
    const float sqrt_8_by_pi = 1.595769122f, cubic = 0.044715f;
    switch (kind) {
    case OPDOCK_KIND_NEG: return vf_mul(x, vf_splat(-1));
    case OPDOCK_KIND_ABS: return vf_abs(x);
    case OPDOCK_KIND_RELU: return vf_max(vf_zero(), x);
    case OPDOCK_KIND_SQRT: return vf_sqrt(x);
    case OPDOCK_KIND_RSQRT: return vf_div(vf_splat(1), vf_sqrt(x));
    case OPDOCK_KIND_EXP: return vf_exp(x);
    case OPDOCK_KIND_LOG: return by_lane(logf, x);
    case OPDOCK_KIND_TANH: return vf_tanh(x);
    case OPDOCK_KIND_SIGMOID: return vf_times_sigmoid(vf_splat(1), x);
    case OPDOCK_KIND_SILU: return vf_times_sigmoid(x, x);
    case OPDOCK_KIND_GELU: {
        vf slope = vf_fma(vf_mul(x, x), vf_splat(sqrt_8_by_pi * cubic), vf_splat(sqrt_8_by_pi));
        return vf_times_sigmoid(x, vf_mul(x, slope));
    }
    case OPDOCK_KIND_ERF: return vf_erf(x);
    default: return by_lane(softplus, x);
    }
}

static void unary_row(const od_task *task, int64_t row) {
    od_row x = row_of(&task->in[0], row), out = row_of(&task->out[0], row);
    for (int64_t i = 0; i < out.length; i += LANES) {
        row_store(out, i, apply(task->kind, row_load(x, i)));
    }
}
OD_ROW_KERNEL(unary, out[0]);

OD_INLINE void glu_as(od_row out, od_row gate, od_row up, int kind, bool dense) {
    for (int64_t i = 0; i < out.length; i += LANES) {
        vf gain = apply(kind, row_get(gate, dense, i));
        row_set(out, dense, i, vf_mul(gain, row_get(up, dense, i)));
    }
}

static void glu_row(const od_task *task, int64_t row) {
    od_row gate = row_of(&task->in[0], row), up = row_of(&task->in[1], row);
    od_row out = row_of(&task->out[0], row);
    if (!is_dense(gate) || !is_dense(up) || !is_dense(out)) {
        glu_as(out, gate, up, task->kind, false);
    } else if (task->kind == OPDOCK_KIND_SILU) {
        glu_as(out, gate, up, OPDOCK_KIND_SILU, true);
    } else {
        glu_as(out, gate, up, task->kind, true);
    }
}
OD_ROW_KERNEL(glu, out[0]);

OD_INLINE vf combine(int kind, vf a, vf b) {
    switch (kind) {
    case OPDOCK_KIND_ADD: return vf_add(a, b);
    case OPDOCK_KIND_SUB: return vf_sub(a, b);
    case OPDOCK_KIND_MUL: return vf_mul(a, b);
    case OPDOCK_KIND_DIV: return vf_div(a, b);
    case OPDOCK_KIND_MAX: return vf_max(a, b);
    default: return vf_min(a, b);
    }
}

OD_INLINE void combine_rows(od_row out, od_row a, od_row b, int kind, bool dense) {
    for (int64_t i = 0; i < out.length; i += LANES) {
        row_set(out, dense, i, combine(kind, row_get(a, dense, i), row_get(b, dense, i)));
    }
}

// A dense row with one number, as in a clamp or a scaling.
static void combine_with(od_row out, od_row a, float number, int kind) {
    const vf b = vf_splat(number);
    for (int64_t i = 0; i < out.length; i += LANES) {
        row_set(out, true, i, combine(kind, row_get(a, true, i), b));
    }
}

// A double holds every f32 and every i32.
OD_INLINE int32_t compare(int kind, double a, double b) {
    return kind == OPDOCK_KIND_EQ ? a == b : kind == OPDOCK_KIND_LT ? a < b : a <= b;
}

OD_INLINE int32_t combine_integers(int kind, int64_t a, int64_t b) {
    switch (kind) {
    case OPDOCK_KIND_ADD: return (int32_t)(uint32_t)(a + b);
    case OPDOCK_KIND_SUB: return (int32_t)(uint32_t)(a - b);
    case OPDOCK_KIND_MUL: return (int32_t)(uint32_t)(a * b);
    case OPDOCK_KIND_MAX: return (int32_t)max64(a, b);
    case OPDOCK_KIND_MIN: return (int32_t)min64(a, b);
    default: return compare(kind, (double)a, (double)b);
    }
}

static void binary_row(const od_task *task, int64_t row) {
    od_row a = row_of(&task->in[0], row), b = row_of(&task->in[1], row);
    od_row out = row_of(&task->out[0], row);
    int kind = task->kind;
    if (task->out[0].type == OD_f32) {
        bool dense = is_dense(a) && is_dense(out);
        if (dense && b.stride == 0) {
            combine_with(out, a, load_f32(b.data), kind);
        } else if (dense && is_dense(b) && kind == OPDOCK_KIND_ADD) {
            combine_rows(out, a, b, OPDOCK_KIND_ADD, true);
        } else {
            combine_rows(out, a, b, kind, false);
        }
        return;
    }
    bool integers = task->in[0].type == OD_i32;
    for (int64_t i = 0; i < out.length; i++) {
        const char *x = a.data + i * a.stride, *y = b.data + i * b.stride;
        store_i32(out.data + i * out.stride, integers
                                                 ? combine_integers(kind, load_i32(x), load_i32(y))
                                                 : compare(kind, load_f32(x), load_f32(y)));
    }
}
OD_ROW_KERNEL(binary, out[0]);

static void where_row(const od_task *task, int64_t row) {
    od_row condition = row_of(&task->in[0], row), out = row_of(&task->out[0], row);
    od_row a = row_of(&task->in[1], row), b = row_of(&task->in[2], row);
    for (int64_t i = 0; i < out.length; i++) {
        od_row chosen = load_i32(condition.data + i * condition.stride) ? a : b;
        store_i32(out.data + i * out.stride, load_i32(chosen.data + i * chosen.stride));
    }
}
OD_ROW_KERNEL(where, out[0]);
