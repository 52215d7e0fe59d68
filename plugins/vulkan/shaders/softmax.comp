// Softmax of each row.
#version 460
#include "kernel.glsl"

ARGUMENTS {
    Tensor x, result;
    uvec4 shape;
};
INPUT(1, float, x);
OUTPUT(2, float, result);

#include "powers.glsl"
#include "rows.glsl"

void each(uvec3 row) {
    float top = LOWEST, total = 0;
    FOR_ELEMENTS top = max(top, AT(x, index));
    top = workgroup_max(top);
    FOR_ELEMENTS total += power(AT(x, index), top);
    total = workgroup_sum(total);
    FOR_ELEMENTS AT(result, index) = share_of(power(AT(x, index), top), total);
}
