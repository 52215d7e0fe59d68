// Strips of both operands of matmul.glsl as f32. The activations are the argument `Tensor a`.
INPUT(2, float, a);
layout(binding = 2) readonly buffer AQuads { vec4 a_quads[]; };

// The byte at which row `i` of the tile starts in `a`.
uint activations_of(uint i) { return byte_at(a, uvec4(row_at(i), 0)); }

mat4 load_activations(uint start, uint n) {
    mat4 values = mat4(0);
    if (WIDE) {
        UNROLL for (uint i = 0; i < 4; i++) values[i] = a_quads[start / 16 + 4 * n + i];
    } else {
        KEEP_LOOP for (uint at = n * STRIP; at < (n + 1) * STRIP; at++) {
            push(values, at < depth ? a_data[(start + at * a.strides.w) / 4] : 0);
        }
    }
    return values;
}

mat4 load_weights(Row row, uint n) { return load_strip(TYPE, WIDE, row, n, depth); }
