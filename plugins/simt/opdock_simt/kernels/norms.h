// The arithmetic of a norm, on four neighbours from `first` of a row that has `width` values.

#include "views.h"

DEVICE float add_squares(float sum, const float values[4], float mean, i64 first, i64 width) {
    UNROLL for (i32 i = 0; i < 4; i++) {
        if (first + i < width) sum += (values[i] - mean) * (values[i] - mean);
    }
    return sum;
}

DEVICE float norm_scale(float squares, i64 width, float eps) {
    return rsqrt(squares / width + eps);
}

DEVICE void normalize4(float values[4], float mean, float scale, Row weight, i64 first, i64 width) {
    float weights[4];
    load4(weight, first, width, weights);
    UNROLL for (i32 i = 0; i < 4; i++) values[i] = (values[i] - mean) * scale * weights[i];
}
