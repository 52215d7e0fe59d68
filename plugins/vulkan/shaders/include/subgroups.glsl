// Every use of subgroups: sums and maxima over a team, which is an aligned run of THREADs whose
// size is a power of two. Include it straight after the workgroup's size, since it renumbers
// THREAD.
//
// Every thread of the workgroup must make each call, as a team that is larger than a subgroup meets
// in shared memory. All the threads of a team get the same bits.
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require

// The host sets this, and asks the driver for full subgroups of this size. It is 1 if the size does
// not divide THREADS, or if the device lacks these operations. spirv.py then cuts them out.
CONSTANT(100) uint SUBGROUP_SIZE = 1;

// Vulkan does not say how it lays gl_LocalInvocationID over the subgroups.
#undef THREAD
#define SUBGROUP (SUBGROUP_SIZE > 1 ? gl_SubgroupID : gl_LocalInvocationID.x)
#define LANE (SUBGROUP_SIZE > 1 ? gl_SubgroupInvocationID : 0u)
#define THREAD (SUBGROUP * SUBGROUP_SIZE + LANE)

const uint FAN_IN = 16; // The most values that a thread joins between two barriers.

#define DEFINE_TEAM_ROUTINES(T)                                                                    \
    shared T T##_of_subgroup[THREADS / SUBGROUP_SIZE];                                             \
                                                                                                   \
    T team_reduce(const bool maximum, T x, const uint size) {                                      \
        if (size < SUBGROUP_SIZE) {                                                                \
            UNROLL for (uint bit = 1; bit < size; bit *= 2) {                                      \
                T other = subgroupShuffleXor(x, bit);                                              \
                x = maximum ? max(x, other) : x + other;                                           \
            }                                                                                      \
        } else if (SUBGROUP_SIZE > 1) {                                                            \
            x = maximum ? subgroupMax(x) : subgroupAdd(x);                                         \
        }                                                                                          \
        const uint subgroups = size / SUBGROUP_SIZE;                                               \
        UNROLL for (uint apart = 1; apart < subgroups; apart *= FAN_IN) {                          \
            if (LANE == 0) T##_of_subgroup[SUBGROUP] = x;                                          \
            barrier();                                                                             \
            uint joined = min(apart * FAN_IN, subgroups), first = SUBGROUP & ~(joined - 1);        \
            x = T##_of_subgroup[first];                                                            \
            for (uint i = apart; i < joined; i += apart) {                                         \
                T other = T##_of_subgroup[first + i];                                              \
                x = maximum ? max(x, other) : x + other;                                           \
            }                                                                                      \
            barrier();                                                                             \
        }                                                                                          \
        return x;                                                                                  \
    }                                                                                              \
                                                                                                   \
    T team_sum(T x, const uint size) { return team_reduce(false, x, size); }                       \
    T team_max(T x, const uint size) { return team_reduce(true, x, size); }                        \
    T workgroup_sum(T x) { return team_sum(x, THREADS); }                                          \
    T workgroup_max(T x) { return team_max(x, THREADS); }

DEFINE_TEAM_ROUTINES(float)
DEFINE_TEAM_ROUTINES(vec4)
