// Reads and writes the elements of views, a row at a time, at any strides.
#pragma once

#include <math.h>
#include <string.h>

#include "opdock.h"

struct opdock_buffer {
    char *bytes;
    size_t size;
};

// The elements along a view's last axis.
typedef struct {
    char *data;
    int64_t length, stride;
    int32_t type;
} row;

static inline char *data_of(const opdock_view *view) { return view->buffer->bytes + view->offset; }

// A view's rows are all its axes but the last, flattened. A view of one axis has one.
static inline int64_t row_count(const opdock_view *view) {
    int64_t count = 1;
    for (int axis = 0; axis < view->rank - 1; axis++) count *= view->shape[axis];
    return count;
}

static inline row row_of(const opdock_view *view, int64_t index) {
    int last = view->rank - 1;
    row r = {NULL, view->shape[last], view->byte_strides[last], view->type};
    if (r.length == 0) return r; // The offset of an empty view means nothing.
    r.data = data_of(view);
    for (int axis = last - 1; axis >= 0; index /= view->shape[axis--]) {
        r.data += index % view->shape[axis] * view->byte_strides[axis];
    }
    return r;
}

enum { F16_SIGN = 0x8000, F16_INFINITY = 0x7C00, F16_NAN = 0x7E00, F16_FRACTION_BITS = 10 };

static inline float from_f16(uint16_t half) {
    // In the place of an f32's bits, they give a value that lacks only the change of exponent bias.
    uint32_t magnitude = half & ~F16_SIGN, bits = magnitude << 13;
    float value;
    memcpy(&value, &bits, sizeof value);
    value = magnitude < F16_INFINITY    ? value * 0x1p112f
            : magnitude == F16_INFINITY ? INFINITY
                                        : NAN;
    return half & F16_SIGN ? -value : value;
}

// It rounds to the nearest, with ties to even.
static inline uint16_t to_f16(float value) {
    uint16_t sign = signbit(value) ? F16_SIGN : 0;
    float size = fabsf(value);
    if (!(size < 0x1p16f)) return sign | (isnan(size) ? F16_NAN : F16_INFINITY);
    int exponent = size < 0x1p-14f ? -14 : ilogbf(size); // Subnormals share the least exponent.
    long steps = lrintf(ldexpf(size, F16_FRACTION_BITS - exponent));
    return sign | (uint16_t)(((exponent + 14) << F16_FRACTION_BITS) + steps);
}

// Element `i` of a row of f32, f16 or i32. A double holds each of them exactly.
static inline double get(row r, int64_t i) {
    const void *element = r.data + i * r.stride;
    switch (r.type) {
    case OPDOCK_TYPE_F32: return *(const float *)element;
    case OPDOCK_TYPE_F16: return from_f16(*(const uint16_t *)element);
    default: return *(const int32_t *)element;
    }
}

static inline void set(row r, int64_t i, double value) {
    void *element = r.data + i * r.stride;
    switch (r.type) {
    case OPDOCK_TYPE_F32: *(float *)element = (float)value; break;
    case OPDOCK_TYPE_F16: *(uint16_t *)element = to_f16((float)value); break;
    default: *(int32_t *)element = (int32_t)value;
    }
}
