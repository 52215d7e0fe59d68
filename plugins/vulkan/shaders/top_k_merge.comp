// Merges lists in pairs: an entry's rank grows by those that beat it in the other list.
#version 460
#include "kernel.glsl"

#include "ranking.glsl"

ARGUMENTS {
    Tensor old_values, old_indices, values, indices;
    uvec4 shape; // The shape of the old lists.
    uint k, span;
};
INPUT(1, uint, old_values);
INPUT(2, uint, old_indices);
OUTPUT(3, uint, values);
OUTPUT(4, uint, indices);

#include "each.glsl"

void each(uvec4 index) {
    uint size = min(k, span), list = index.w / size, bits = AT(old_values, index);
    uint other = min((list ^ 1) * size, shape.w), low = other, high = min(other + size, shape.w);
    int least = order(bits) + int(list % 2 == 0); // The earlier list wins a tie.
    while (low < high) {
        uint middle = (low + high) / 2;
        if (order(AT(old_values, uvec4(index.xyz, middle))) >= least) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    uint rank = index.w - list * size + low - other;
    if (rank < k) {
        uvec4 place = uvec4(index.xyz, list / 2 * min(k, 2 * span) + rank);
        AT(values, place) = bits;
        AT(indices, place) = AT(old_indices, index);
    }
}
