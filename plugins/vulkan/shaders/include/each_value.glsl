// As each.glsl, for a kernel whose results may be the activations of a matmul.
layout(local_size_x = 128) in;

#include "subgroups.glsl"

#include "quantizing.glsl"

float each(uvec4 index);

void run(uint group) {
    uint at = group * THREADS + THREAD;
    uvec4 index = unravel(at, shape);
    bool real = index.x < shape.x;
    float value = real ? each(index) : 0;
    if (QUANTIZES) store_int8(1, vec4(value, 0, 0, 0), at, real);
}
