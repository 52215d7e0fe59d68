// `top_k` keeps a sorted list for each `span` of a row's elements, with at most `k` entries. The
// lists of a row lie end to end, so the last list that is left is the result.

#include "views.h"

#define F32_SIGN 0x80000000u
#define F32_INFINITY 0x7f800000u

DEVICE u32 without_nan(u32 bits) {
    return (bits & ~F32_SIGN) > F32_INFINITY ? F32_SIGN | F32_INFINITY : bits;
}

// Orders the bits of f32s as their values are ordered. Both zeros are equal, and no order is 0.
DEVICE u32 order_of(u32 bits) { return bits & F32_SIGN ? -bits : bits | F32_SIGN; }
