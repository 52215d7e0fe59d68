// Rounds the activations of matmul_f16 once, for all the tiles that read them. Each row is padded
// with zeros to whole strips, and is marked if f16 cannot hold it.
#version 460
#include "kernel.glsl"

ARGUMENTS {
    Tensor x, octets, spoiled_rows;
    uvec4 shape;
};
INPUT(1, float, x);
OUTPUT(2, uvec4, octets);
OUTPUT(3, uint, spoiled_rows);

#include "octets.glsl"
#include "rows.glsl"

void each(uvec3 row) {
    uint spoiled = 0;
    for (uint n = THREAD; n < 2 * ceil_div(shape.w, 2 * OCTET); n += THREADS) {
        mat2x4 values;
        UNROLL for (uint i = 0; i < OCTET; i++) {
            // A branch would make each load wait for the last.
            uint at = n * OCTET + i;
            values[i / 4][i % 4] = mix(0, AT(x, uvec4(row, min(at, shape.w - 1))), at < shape.w);
        }
        uvec4 octet = to_octet(values[0], values[1]);
        octets_data[byte_at(octets, uvec4(row, 0)) / 16 + n] = octet;
        spoiled |= spoiled_bits(octet);
    }
    uint mark = uint(workgroup_max(float(spoiled != 0)));
    if (THREAD == 0) AT(spoiled_rows, uvec4(row, 0)) = mark;
}
