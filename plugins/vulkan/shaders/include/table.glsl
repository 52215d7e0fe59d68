// Tables of [rows, heads, elements]. One may have more segments than a device has descriptors, so
// kernels reach them by address.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_shader_16bit_storage : require

// A Tensor that is reached by address.
struct Segment {
    uvec4 strides;
    uint offset;
    uvec2 base; // Its address, which is a multiple of 16.
};

layout(buffer_reference, buffer_reference_align = 16) readonly buffer Segments { Segment at[]; };
layout(buffer_reference, buffer_reference_align = 16) readonly buffer Quad { uvec4 bits; };
layout(buffer_reference, buffer_reference_align = 4) buffer Word { uint bits; };
layout(buffer_reference, buffer_reference_align = 2) buffer Short { uint16_t bits; };

struct Table {
    uvec2 segments;
    uint segment_rows, rows;
};

struct Row {
    uvec2 base;
    uint offset, stride;
};

bool holds(Table table, int row) { return uint(row) < table.rows; }

Row row_of(Segment segment, uvec3 index) {
    uvec3 steps = segment.strides.xyz * index;
    return Row(segment.base, segment.offset + steps.x + steps.y + steps.z, segment.strides.w);
}

// The segment that holds `row`, and the row's number within it.
Segment segment_of(Table table, uint row, out uint within) {
    uint index = row / table.segment_rows;
    within = row - index * table.segment_rows;
    return Segments(table.segments).at[index];
}

Row table_row(Table table, uint row, uint head) {
    uint within;
    Segment segment = segment_of(table, row, within);
    return row_of(segment, uvec3(0, within, head));
}

// The byte offset of an element, or of a block.
uint byte_at(Row row, uint index) { return row.offset + index * row.stride; }

// An index into an array would take three times the instructions on RADV, which widens it first.
uvec2 address_of(Row row, uint byte) {
    uint carry, low = uaddCarry(row.base.x, byte, carry);
    return uvec2(low, row.base.y + carry);
}

// The aligned 4 bytes that hold `byte`, and the aligned 16 that start at it.
uint word_at(Row row, uint byte) { return Word(address_of(row, byte & ~3)).bits; }
uvec4 quad_at(Row row, uint byte) { return Quad(address_of(row, byte)).bits; }

void put_word(Row row, uint byte, uint bits) { Word(address_of(row, byte)).bits = bits; }
void put_short(Row row, uint byte, uint bits) {
    Short(address_of(row, byte)).bits = uint16_t(bits);
}

float load_f32(Row row, uint index) { return uintBitsToFloat(word_at(row, byte_at(row, index))); }
void store_f32(Row row, uint index, float x) {
    put_word(row, byte_at(row, index), floatBitsToUint(x));
}
