// Makes the list of one span of a row. An element's rank is the count of those that beat it.
//
// Counting is quadratic, so where each thread has several elements they are sifted first: none that
// is below the k-th best of the threads' maxima can be in the list. That leaves about 1.4 k of them
// at most on random data, and never more than the elements of k threads.
#version 460
#include "kernel.glsl"

#include "ranking.glsl"

layout(local_size_x_id = 0) in;
CONSTANT(1) uint OWN = 1;      // The elements of a span that each thread has.
CONSTANT(2) uint CAPACITY = 1; // The most elements that sifting may leave, and at least THREADS.

ARGUMENTS {
    Tensor x, values, indices;
    uvec4 shape;
    uint k;
};
INPUT(1, uint, x);
OUTPUT(2, uint, values);
OUTPUT(3, uint, indices);

// A key is an element's order and its place in the span.
shared ivec2 keys[CAPACITY];
shared ivec2 threshold;
shared uint survivors;

const int ABSENT = int(F32_SIGN); // Below the order of any value.

bool beats(ivec2 a, ivec2 b) { return a.x > b.x || a.x == b.x && a.y < b.y; }

uint rank_among(uint count, ivec2 key) {
    uint rank = 0;
    for (uint at = 0; at < count; at++) rank += uint(beats(keys[at], key));
    return rank;
}

void run(uint group) {
    const uint SPAN = OWN * THREADS;
    uvec4 list = unravel(group, uvec4(shape.xyz, ceil_div(shape.w, SPAN)));
    uint first = list.w * SPAN, size = min(SPAN, shape.w - first), count = size;

    int orders[OWN];
    ivec2 best = ivec2(ABSENT, THREAD);
    UNROLL for (uint i = 0; i < OWN; i++) {
        uint place = i * THREADS + THREAD;
        uint bits = AT(x, uvec4(list.xyz, first + min(place, size - 1)));
        orders[i] = mix(ABSENT, order(without_nan(bits)), place < size);
        if (orders[i] > best.x) best = ivec2(orders[i], place);
    }
    keys[THREAD] = best;
    if (THREAD == 0) survivors = 0;
    barrier();

    if (OWN > 1) {
        if (rank_among(THREADS, best) == k - 1) threshold = best;
        barrier();
        UNROLL for (uint i = 0; i < OWN; i++) {
            ivec2 key = ivec2(orders[i], i * THREADS + THREAD);
            // No two keys are equal, so the order in which they arrive changes no rank.
            if (key.x != ABSENT && !beats(threshold, key)) keys[atomicAdd(survivors, 1)] = key;
        }
        barrier();
        count = survivors;
    }

    for (uint at = THREAD; at < count; at += THREADS) {
        uint chosen = first + keys[at].y, bits = without_nan(AT(x, uvec4(list.xyz, chosen)));
        uint rank = rank_among(count, keys[at]);
        if (rank < k) {
            uvec4 entry = uvec4(list.xyz, list.w * min(k, SPAN) + rank);
            AT(values, entry) = bits;
            AT(indices, entry) = chosen;
        }
    }
}
