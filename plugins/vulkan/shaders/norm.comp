// rms_norm, and layer_norm if CENTRED.
#version 460
#include "kernel.glsl"

CONSTANT(1) bool CENTRED = false;

ARGUMENTS {
    Tensor x, weight, bias, result;
    uvec4 shape;
    float eps;
};
INPUT(1, float, x);
INPUT(2, float, weight);
INPUT(3, float, bias);
OUTPUT(4, float, result);

#include "rows.glsl"

void each(uvec3 row) {
    float mean = 0, squares = 0;
    if (CENTRED) {
        FOR_ELEMENTS mean += AT(x, index);
        mean = workgroup_sum(mean) / shape.w;
    }
    FOR_ELEMENTS {
        float centred = AT(x, index) - mean;
        squares += centred * centred;
    }
    float scale = inversesqrt(workgroup_sum(squares) / shape.w + eps);
    FOR_ELEMENTS {
        float y = (AT(x, index) - mean) * scale * AT(weight, index.w);
        AT(result, index) = CENTRED ? y + AT(bias, index.w) : y;
    }
}
