// What lies between the projections of Q, K and V and their attention. Each is a chain of an
// rms_norm, RoPE and a write to the cache, or some of those. A workgroup takes one head of a token.
#version 460
#include "kernel.glsl"

#include "table.glsl"

layout(local_size_x = 64) in;

#include "subgroups.glsl"

struct Chain {
    Segment x;                       // [tokens, heads, width]
    Segment weight, normed;          // If it has a norm.
    Segment cosines, sines, rotated; // If it has RoPE.
    Segment ids;                     // If it has a write.
    Table table;
    uint width, pairs, type;
    float eps;
    bool has_norm, has_rope, adjacent, has_write;
};

ARGUMENTS {
    uvec4 first_heads; // Each of three chains' first among all the heads, and then their number.
    Chain chains[];
};

#include "norms.glsl"
#include "rotation.glsl"
#include "storing.glsl"

const uint WIDEST_HEAD = 1024;

shared float head[WIDEST_HEAD];

#define FOR_OWN(count) for (uint i = THREAD; i < count; i += THREADS)

void normalize_head(uint c, uvec3 index, uint width) {
    Row weight = row_of(chains[c].weight, uvec3(0)), normed = row_of(chains[c].normed, index);
    float squares = 0;
    FOR_OWN(width) squares += head[i] * head[i];
    float scale = norm_scale(squares, width, chains[c].eps);
    FOR_OWN(width) {
        head[i] = head[i] * scale * load_f32(weight, i);
        store_f32(normed, i, head[i]);
    }
}

void rotate_head(uint c, uvec3 index, uint width) {
    uvec3 token = uvec3(0, 0, index.y);
    Row cosines = row_of(chains[c].cosines, token), sines = row_of(chains[c].sines, token);
    Row rotated = row_of(chains[c].rotated, index);
    FOR_OWN(chains[c].pairs) {
        uvec2 at = pair_of(chains[c].adjacent, i, chains[c].pairs);
        vec2 pair = rotate(vec2(head[at.x], head[at.y]), load_f32(cosines, i), load_f32(sines, i));
        head[at.x] = pair.x, head[at.y] = pair.y;
    }
    barrier();
    FOR_OWN(width) store_f32(rotated, i, head[i]);
}

void write_head(uint type, Row row, uint width) {
    if (!is_block(type)) {
        FOR_OWN(width) store_plain(type, row, i, floatBitsToUint(head[i]));
    } else if (THREAD < width / BLOCK) {
        float values[BLOCK];
        UNROLL for (uint i = 0; i < BLOCK; i++) values[i] = head[THREAD * BLOCK + i];
        store_block(type, row, THREAD, values);
    }
}

void run(uint group) {
    uint token = group / first_heads.w, own = group - token * first_heads.w;
    uint c = uint(own >= first_heads.y) + uint(own >= first_heads.z), width = chains[c].width;
    uvec3 index = uvec3(0, token, own - first_heads[c]);
    int id = -1;
    if (chains[c].has_write) {
        Row ids = row_of(chains[c].ids, uvec3(0));
        id = int(word_at(ids, byte_at(ids, token)));
    }

    Row x = row_of(chains[c].x, index);
    FOR_OWN(width) head[i] = load_f32(x, i);
    if (chains[c].has_norm) normalize_head(c, index, width);
    barrier();
    if (chains[c].has_rope) rotate_head(c, index, width);
    if (holds(chains[c].table, id)) {
        write_head(chains[c].type, table_row(chains[c].table, id, index.z), width);
    }
}
