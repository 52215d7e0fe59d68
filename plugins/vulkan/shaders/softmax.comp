// Softmax of each row.
#version 460
#include "kernel.glsl"

ARGUMENTS {
    Tensor x, result;
    uvec4 shape;
};
INPUT(1, float, x);
OUTPUT(2, float, result);

#include "rows.glsl"

// `precise`, lest the driver spread exp's log2(e) over the two terms, which would then cancel.
float power(float value, float top) {
    precise float below = value - top;
    return exp(below);
}

void each(uvec3 row) {
    float top = LOWEST, total = 0;
    FOR_ELEMENTS top = max(top, AT(x, index));
    top = workgroup_max(top);
    FOR_ELEMENTS total += power(AT(x, index), top);
    // The largest power is 1, so only a wholly masked row sums to less than a half.
    total = max(workgroup_sum(total), 0.5);
    FOR_ELEMENTS AT(result, index) = power(AT(x, index), top) / total;
}
