// Tables of [rows, heads, elements]. One may have more segments than a device has descriptors, so
// kernels reach them by address.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_shader_16bit_storage : require

struct Segment {
    uvec4 strides;
    uint offset;
    uvec2 base; // Its address, which is a multiple of 16.
};

layout(buffer_reference, buffer_reference_align = 16) readonly buffer Segments { Segment at[]; };
layout(buffer_reference, buffer_reference_align = 16) readonly buffer Quads { uvec4 at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, buffer_reference_align = 2) buffer Shorts { uint16_t at[]; };

struct Table {
    uvec2 segments;
    uint segment_rows, rows;
};

struct Row {
    uvec2 base;
    uint offset, stride;
};

bool holds(Table table, int row) { return uint(row) < table.rows; }

Row table_row(Table table, uint row, uint head) {
    uint index = row / table.segment_rows;
    Segment segment = Segments(table.segments).at[index];
    uvec2 steps = segment.strides.yz * uvec2(row - index * table.segment_rows, head);
    return Row(segment.base, segment.offset + steps.x + steps.y, segment.strides.w);
}

// The byte offset of an element, or of a block.
uint byte_at(Row row, uint index) { return row.offset + index * row.stride; }

// The aligned 4 or 16 bytes that hold `byte`.
uint word_at(Row row, uint byte) { return Words(row.base).at[byte / 4]; }
uvec4 quad_at(Row row, uint byte) { return Quads(row.base).at[byte / 16]; }

void put_word(Row row, uint byte, uint bits) { Words(row.base).at[byte / 4] = bits; }
void put_short(Row row, uint byte, uint bits) { Shorts(row.base).at[byte / 2] = uint16_t(bits); }

float load_f32(Row row, uint index) { return uintBitsToFloat(word_at(row, byte_at(row, index))); }
void store_f32(Row row, uint index, float x) {
    put_word(row, byte_at(row, index), floatBitsToUint(x));
}
