// The sum or the maximum of each row.
#version 460
#include "kernel.glsl"

CONSTANT(1) bool MAXIMUM = false;

ARGUMENTS {
    Tensor x, result;
    uvec4 shape;
    bool continued; // `result` holds that of the row's earlier part.
};
INPUT(1, float, x);
OUTPUT(2, float, result);

#include "rows.glsl"

void each(uvec3 row) {
    float own = MAXIMUM ? MINUS_INFINITY : 0;
    if (continued && THREAD == 0) own = AT(result, uvec4(row, 0));
    FOR_ELEMENTS own = MAXIMUM ? max(own, AT(x, index)) : own + AT(x, index);
    float total = team_reduce(MAXIMUM, own, THREADS);
    if (THREAD == 0) AT(result, uvec4(row, 0)) = total;
}
