// A kernel with one workgroup for each row of its argument `shape`.
layout(local_size_x_id = 0) in;

#include "subgroups.glsl"

// Visits this thread's elements of the row, as `uvec4 index`.
#define FOR_ELEMENTS for (uvec4 index = uvec4(row, THREAD); index.w < shape.w; index.w += THREADS)

void each(uvec3 row);

void run(uint group) { each(unravel(group, uvec4(shape.xyz, 1)).xyz); }
