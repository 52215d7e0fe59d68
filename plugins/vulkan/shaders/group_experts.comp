// Sorts the pairs of a token and a slot into tiles of one expert, padded with -1. Ids out of range
// have tiles of their own. The order within an expert varies, and changes no result.
#version 460
#include "kernel.glsl"

layout(local_size_x = 256) in;

const uint MOST_EXPERTS = 1024;

ARGUMENTS {
    Tensor ids, pairs; // [tokens, slots] and [tiles, side]
    uint count, slots, experts, tiles, side;
};
INPUT(1, uint, ids);
// Coherent, since one thread pads a place and another may then fill it.
layout(binding = 2) coherent buffer Pairs { int pairs_data[]; };

shared uint next[MOST_EXPERTS + 1];

uint expert_of(uint pair) { return min(AT(ids, uvec2(pair / slots, pair % slots)), experts); }

void run(uint group) {
    for (uint e = THREAD; e <= experts; e += THREADS) next[e] = 0;
    for (uint at = THREAD; at < tiles * side; at += THREADS) AT(pairs, at) = -1;
    memoryBarrierBuffer();
    barrier();
    for (uint pair = THREAD; pair < count; pair += THREADS) atomicAdd(next[expert_of(pair)], 1);
    barrier();
    if (THREAD == 0) {
        for (uint e = 0, start = 0; e <= experts; e++) {
            uint size = ceil_div(next[e], side) * side;
            next[e] = start;
            start += size;
        }
    }
    barrier();
    for (uint pair = THREAD; pair < count; pair += THREADS) {
        uint at = atomicAdd(next[expert_of(pair)], 1);
        AT(pairs, at) = int(pair);
    }
}
