// Sorts each span of THREADS elements: an element's rank is the count of those that beat it.
#version 460
#include "kernel.glsl"

#include "ranking.glsl"

layout(local_size_x_id = 0) in;

ARGUMENTS {
    Tensor x, values, indices;
    uvec4 shape;
    uint k;
};
INPUT(1, uint, x);
OUTPUT(2, uint, values);
OUTPUT(3, uint, indices);

shared int keys[THREADS];

void run(uint group) {
    uvec4 list = unravel(group, uvec4(shape.xyz, ceil_div(shape.w, THREADS)));
    uint first = list.w * THREADS, count = min(THREADS, shape.w - first);
    uint bits = without_nan(AT(x, uvec4(list.xyz, first + min(THREAD, count - 1))));
    int key = order(bits);
    keys[THREAD] = key;
    barrier();

    uint rank = 0;
    for (uint i = 0; i < count; i++) rank += uint(keys[i] > key || keys[i] == key && i < THREAD);
    if (THREAD < count && rank < k) {
        uvec4 place = uvec4(list.xyz, list.w * min(k, THREADS) + rank);
        AT(values, place) = bits;
        AT(indices, place) = first + THREAD;
    }
}
