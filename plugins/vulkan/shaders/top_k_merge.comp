// Merges each `fan_in` lists into one. A thread takes an entry, whose rank grows by those that beat
// it in the other lists, and leaves once that is past `k`.
#version 460
#include "kernel.glsl"

#include "ranking.glsl"

// The lists that a thread searches together, so that their loads overlap. It divides `fan_in`.
const uint TOGETHER = 8;

ARGUMENTS {
    Tensor old_values, old_indices, values, indices;
    uvec4 shape; // The shape of the old lists.
    uint k, fan_in;
    uint size, new_size; // The entries of an old list and of a new one, but for a row's last.
};
INPUT(1, uint, old_values);
INPUT(2, uint, old_indices);
OUTPUT(3, uint, values);
OUTPUT(4, uint, indices);

#include "each.glsl"

void each(uvec4 index) {
    uint own = index.w / size, rank = index.w - own * size, bits = AT(old_values, index);
    uint first = own / fan_in * fan_in, stop = min(first + fan_in, ceil_div(shape.w, size));
    for (uint list = first; list < stop && rank < k; list += TOGETHER) {
        uint ahead[TOGETHER];
        UNROLL for (uint i = 0; i < TOGETHER; i++) ahead[i] = 0;
        for (uint stride = 1u << findMSB(size); stride > 0; stride /= 2) {
            UNROLL for (uint i = 0; i < TOGETHER; i++) {
                uint probe = (list + i) * size + ahead[i] + stride - 1;
                int other = order(AT(old_values, uvec4(index.xyz, min(probe, shape.w - 1))));
                bool inside = ahead[i] + stride <= size && probe < shape.w;
                int least = order(bits) + int(list + i > own); // The earlier list wins a tie.
                ahead[i] += mix(0, stride, inside && other >= least);
            }
        }
        UNROLL for (uint i = 0; i < TOGETHER; i++) rank += mix(ahead[i], 0, list + i == own);
    }
    if (rank < k) {
        uvec4 place = uvec4(index.xyz, own / fan_in * new_size + rank);
        AT(values, place) = bits;
        AT(indices, place) = AT(old_indices, index);
    }
}
