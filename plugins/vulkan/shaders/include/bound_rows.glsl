// Rows of the argument `Tensor source`, for formats.glsl to read.
INPUT(1, uint, source);
layout(binding = 1) readonly buffer SourceQuads { uvec4 source_quads[]; };

struct Row {
    uint offset, stride;
};

Row source_row(uvec3 index) { return Row(byte_at(source, uvec4(index, 0)), source.strides.w); }

// The aligned 4 or 16 bytes that hold `byte`.
uint word_at(Row row, uint byte) { return source_data[byte / 4]; }
uvec4 quad_at(Row row, uint byte) { return source_quads[byte / 16]; }
