// top_k keeps a sorted list for each `span` of a row's elements, with at most `k` entries. The
// lists of a row lie end to end.
#include "types.glsl"

uint without_nan(uint bits) { return is_nan(bits) ? F32_SIGN | F32_INFINITY : bits; }

// Orders the bits of f32s as their values are ordered. Both zeros are equal.
int order(uint bits) { return bits < F32_SIGN ? int(bits) : -int(bits & ~F32_SIGN); }
