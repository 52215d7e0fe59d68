// rms_norm, and layer_norm if CENTRED. If ADDS, its operand is `sum = x + addend`.
//
// While decoding, one workgroup has the device to itself and waits for each load. So a thread takes
// several slots of the row in each turn, and loads them all before it stores any.
#version 460
#include "kernel.glsl"

CONSTANT(1) bool CENTRED = false;
CONSTANT(2) bool ADDS = false;
CONSTANT(3) bool WIDE = false; // A slot has four elements, and else one followed by zeros.

ARGUMENTS {
    Tensor x, addend, sum, weight, bias, result, int8_codes, int8_factors;
    uvec4 shape;
    float eps;
};

// An operand's memory as floats, and again as groups of four.
#define WIDE_INPUT(n, name)                                                                        \
    INPUT(n, float, name);                                                                         \
    layout(binding = n) readonly buffer name##_4 { vec4 name##_quads[]; }
#define WIDE_OUTPUT(n, name)                                                                       \
    OUTPUT(n, float, name);                                                                        \
    layout(binding = n) buffer name##_4 { vec4 name##_quads[]; }
WIDE_INPUT(1, x);
WIDE_INPUT(2, addend);
WIDE_OUTPUT(3, sum);
WIDE_INPUT(4, weight);
WIDE_INPUT(5, bias);
WIDE_OUTPUT(6, result);

#define QUAD_AT(name, index) name##_quads[byte_at(name, index) / 16]
#define LOAD(name, index) (WIDE ? QUAD_AT(name, index) : vec4(AT(name, index), 0, 0, 0))
#define STORE(name, index, values)                                                                 \
    if (WIDE) QUAD_AT(name, index) = values;                                                       \
    if (!WIDE) AT(name, index) = values.x

#include "rows.glsl"

#include "norms.glsl"
#include "quantizing.glsl"

const uint SLOTS = 4, SLOT_SIZE = WIDE ? 4 : 1, SLOTS_APART = THREADS * SLOT_SIZE;

vec4 operand(uvec4 index) { return ADDS ? LOAD(x, index) + LOAD(addend, index) : LOAD(x, index); }
vec4 less(vec4 values, float mean) { return values - vec4(mean, vec3(WIDE ? mean : 0)); }

// Past the row's end, a slot repeats the thread's first, so that no load needs a branch.
uvec4 slot_index(uvec3 row, uint first, uint slot) {
    uint at = first + slot * SLOTS_APART;
    return uvec4(row, at < shape.w ? at : first);
}

bool has_slot(uint first, uint slot) { return first + slot * SLOTS_APART < shape.w; }

// This thread's sum of the elements less `mean`, or of their squares.
float own_total(const bool squares, uvec3 row, float mean) {
    vec4 totals = vec4(0);
    for (uint first = THREAD * SLOT_SIZE; first < shape.w; first += SLOTS * SLOTS_APART) {
        UNROLL for (uint slot = 0; slot < SLOTS; slot++) {
            vec4 values = less(operand(slot_index(row, first, slot)), mean);
            values = mix(vec4(0), values, bvec4(has_slot(first, slot)));
            totals += squares ? values * values : values;
        }
    }
    return totals.x + totals.y + totals.z + totals.w;
}

void scale_slots(uvec3 row, uint first, float mean, float scale, out vec4 results[SLOTS]) {
    vec4 operands[SLOTS];
    UNROLL for (uint slot = 0; slot < SLOTS; slot++) {
        uvec4 index = slot_index(row, first, slot);
        operands[slot] = operand(index);
        results[slot] = less(operands[slot], mean) * scale * LOAD(weight, index.w);
        if (CENTRED) results[slot] += LOAD(bias, index.w);
    }
    UNROLL for (uint slot = 0; slot < SLOTS; slot++) {
        uvec4 index = slot_index(row, first, slot);
        if (!has_slot(first, slot)) continue;
        if (ADDS) {
            STORE(sum, index, operands[slot]);
        }
        STORE(result, index, results[slot]);
    }
}

void each(uvec3 row) {
    float mean = CENTRED ? workgroup_sum(own_total(false, row, 0)) / shape.w : 0;
    float scale = norm_scale(own_total(true, row, mean), shape.w, eps);
    uint row_start = ((row.x * shape.y + row.y) * shape.z + row.z) * shape.w;
    for (uint start = 0; start < shape.w; start += SLOTS * SLOTS_APART) {
        uint first = start + THREAD * SLOT_SIZE;
        vec4 results[SLOTS] = {vec4(0), vec4(0), vec4(0), vec4(0)};
        if (has_slot(first, 0)) scale_slots(row, first, mean, scale, results);
        if (!QUANTIZES) continue;
        UNROLL for (uint slot = 0; slot < SLOTS; slot++) {
            uint at = row_start + first + slot * SLOTS_APART;
            store_int8(SLOT_SIZE, results[slot], at, has_slot(first, slot));
        }
    }
}
