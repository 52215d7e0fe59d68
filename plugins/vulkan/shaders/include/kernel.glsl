// What every kernel starts from: its arguments, its operands and its place in the grid.
//
// The host finds arguments, operands and specialization constants by their names in the SPIR-V.
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_spirv_intrinsics : require

// SignedZeroInfNanPreserve. Without it a driver may assume that no value is -inf, the mask.
spirv_execution_mode(capabilities = [4466], 4461, 32);

#define MINUS_INFINITY uintBitsToFloat(0xFF800000u)
#define THREAD gl_LocalInvocationID.x
#define THREADS gl_WorkGroupSize.x
#define UNROLL [[unroll]]
#define KEEP_LOOP [[dont_unroll]]

// A view with four axes, of which the first may be padding. Strides and offset count bytes.
struct Tensor {
    uvec4 strides;
    uint offset;
};

// No uniform buffer: lavapipe would compile a shader anew for each set of values in one.
#define ARGUMENTS layout(binding = 0) readonly restrict buffer Arguments
#define CONSTANT(id) layout(constant_id = id) const

// A loop over registers, which a GPU must unroll. The host sets SOFTWARE for a driver that has no
// such need and would take many seconds to compile the copies. That hides the count from it.
CONSTANT(110) bool SOFTWARE = false;
#define FOR_EACH(i, count)                                                                         \
    UNROLL for (uint i = 0; i < (SOFTWARE ? (count) * gl_NumWorkGroups.z : (count)); i++)

// The memory of the argument `Tensor name`, whose elements `AT` reads and writes.
#define INPUT(n, type, name)                                                                       \
    layout(binding = n) readonly buffer name##_ { type name##_data[]; }
#define OUTPUT(n, type, name)                                                                      \
    layout(binding = n) buffer name##_ { type name##_data[]; }
#define AT(name, index) name##_data[byte_at(name, index) / 4]

uint byte_at(Tensor x, uvec4 index) {
    uvec4 steps = x.strides * index;
    return x.offset + steps.x + steps.y + steps.z + steps.w;
}
uint byte_at(Tensor x, uvec3 index) { return byte_at(x, uvec4(0, index)); }
uint byte_at(Tensor x, uvec2 index) { return byte_at(x, uvec4(0, 0, index)); }
uint byte_at(Tensor x, uint index) { return byte_at(x, uvec4(0, 0, 0, index)); }

// The index of the `n`th element of `shape`. Past the last, its first part is out of range.
uvec4 unravel(uint n, uvec4 shape) {
    uint row = n / shape.w, plane = row / shape.z, cube = plane / shape.y;
    return uvec4(cube, plane - cube * shape.y, row - plane * shape.z, n - row * shape.w);
}

uint ceil_div(uint a, uint b) { return (a + b - 1) / b; }
uvec2 ceil_div(uvec2 a, uvec2 b) { return (a + b - 1) / b; }

// Workgroups are numbered along one line. The host folds it to fit the grid's limits, and may cut
// it into several submissions.
layout(push_constant) uniform Slice { uint first_group, end_group; };

void run(uint group);

void main() {
    uint group = first_group + gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
    if (group < end_group) run(group);
}
