// A kernel with one workgroup for each row of its argument `shape`, at any subgroup size.
#extension GL_KHR_shader_subgroup_arithmetic : require

layout(local_size_x_id = 0) in;

// Visits this thread's elements of the row, as `uvec4 index`.
#define FOR_ELEMENTS for (uvec4 index = uvec4(row, THREAD); index.w < shape.w; index.w += THREADS)

shared float partial[THREADS];

// The sum or the maximum of `x` over the workgroup, with the same bits in every thread.
float combine(const bool maximum, float x) {
    x = maximum ? subgroupMax(x) : subgroupAdd(x);
    if (subgroupElect()) partial[gl_SubgroupID] = x;
    barrier();
    x = partial[0];
    for (uint i = 1; i < gl_NumSubgroups; i++) x = maximum ? max(x, partial[i]) : x + partial[i];
    barrier();
    return x;
}

float workgroup_sum(float x) { return combine(false, x); }
float workgroup_max(float x) { return combine(true, x); }

void each(uvec3 row);

void run(uint group) { each(unravel(group, uvec4(shape.xyz, 1)).xyz); }
