// Reads a `Row` of any type as f32. A strip of 16 values is a mat4, four to each column.
#include "types.glsl"

#include "blocks.glsl"

vec4 dequantize(const uint type, Strip strip, uint column) {
    ivec4 codes = ivec4(uvec4(strip.codes[column]) << uvec4(24, 16, 8, 0)) >> 24;
    return has_offset(type) ? codes * strip.scale + strip.offset : codes * strip.scale;
}

// Element `n` of a plain type, as the bits of an f32, or of an i32.
uint plain_bits(const uint type, Row row, uint n) {
    uint byte = row.offset + n * row.stride;
    if (!is_16_bit(type)) return word_at(row, byte);
    return type == OD_f16 ? floatBitsToUint(f16_from(row, byte)) : short_from(row, byte) << 16;
}

uint load_bits(const uint type, Row row, uint n) {
    if (!is_block(type)) return plain_bits(type, row, n);
    return floatBitsToUint(dequantize(type, unpack(type, row, n / STRIP), n / 4 % 4)[n % 4]);
}

vec4 widen(const uint type, uvec2 words) {
    if (type == OD_f16) return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));
    return uintBitsToFloat(words.xxyy << uvec4(16, 0, 16, 0) & 0xFFFF0000u);
}

// Shifts a strip down by one, and ends it with `x`. A run-time index would spill its registers.
void push(inout mat4 strip, float x) {
    strip = mat4(strip[0].yzw, strip[1].x, strip[1].yzw, strip[2].x, strip[2].yzw, strip[3].x,
                 strip[3].yzw, x);
}

// Strip `n` of a row of `size` elements, with zeros past its end. A `wide` row is dense, starts at
// a multiple of 16 bytes, and holds whole strips.
mat4 load_strip(const uint type, const bool wide, Row row, uint n, uint size) {
    mat4 values = mat4(0);
    if (is_block(type)) {
        Strip strip = unpack(type, row, n);
        UNROLL for (uint i = 0; i < 4; i++) values[i] = dequantize(type, strip, i);
    } else if (wide && is_16_bit(type)) {
        uvec4 a = quad_at(row, row.offset + 32 * n), b = quad_at(row, row.offset + 32 * n + 16);
        values = mat4(widen(type, a.xy), widen(type, a.zw), widen(type, b.xy), widen(type, b.zw));
    } else if (wide) {
        UNROLL for (uint i = 0; i < 4; i++) {
            values[i] = uintBitsToFloat(quad_at(row, row.offset + 64 * n + 16 * i));
        }
    } else {
        KEEP_LOOP for (uint at = n * STRIP; at < (n + 1) * STRIP; at++) {
            push(values, at < size ? uintBitsToFloat(plain_bits(type, row, at)) : 0);
        }
    }
    return values;
}

float strip_dot(mat4 a, mat4 b) {
    vec4 sums = a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
    return sums.x + sums.y + sums.z + sums.w;
}
