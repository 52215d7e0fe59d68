// The element types, and casts between the plain ones. Vulkan leaves it to the driver how a cast
// rounds and whether it keeps subnormals, so these work on the bits.
#include "opdock_types.h"

const uint F32_SIGN = 0x80000000u, F32_INFINITY = 0x7F800000u;
const uint F16_SIGN = 0x8000u, F16_INFINITY = 0x7C00u, F16_NAN = 0x7E00u, BF16_NAN = 0x7FC0u;

bool is_block(const uint type) { return !OD_IS_PLAIN(type); }
bool is_16_bit(const uint type) { return type == OD_f16 || type == OD_bf16; }
bool is_nan(uint bits) { return (bits & ~F32_SIGN) > F32_INFINITY; }

// Converts the f16 in the low 16 bits.
float from_f16(uint bits) {
    const float F16_TINY = 6.103515625e-5;
    // The last bit of an f32 just above a half is worth that of a subnormal f16.
    float size = uintBitsToFloat(0x3F000000u | bits & 0x3FF) - 0.5, x = unpackHalf2x16(bits).x;
    return abs(x) < F16_TINY ? uintBitsToFloat(floatBitsToUint(size) | bits << 16 & F32_SIGN) : x;
}

// `x >> count`, rounded to nearest with ties to even. `count` is 1 to 31.
uint shift_rounding(uint x, uint count) {
    return (x + (1u << (count - 1)) - 1 + ((x >> count) & 1)) >> count;
}

// These take the bits of an f32.
uint to_bf16(uint bits) { return is_nan(bits) ? BF16_NAN : shift_rounding(bits, 16); }

uint to_f16(uint bits) {
    const uint REBIAS = 127 - 15, DROPPED = 23 - 10;
    uint size = bits & ~F32_SIGN, exponent = size >> 23, rounded;
    if (exponent > REBIAS) {
        rounded = min(shift_rounding(size - (REBIAS << 23), DROPPED), F16_INFINITY);
    } else {
        uint significand = (size & 0x7FFFFF) | 0x800000;
        rounded = shift_rounding(significand, min(DROPPED + 1 + REBIAS - exponent, 31));
    }
    return ((bits >> 16) & F16_SIGN) | (is_nan(bits) ? F16_NAN : rounded);
}

uint to_16_bit(const uint type, uint bits) { return type == OD_f16 ? to_f16(bits) : to_bf16(bits); }

float from_i32(int x) {
    uint size = x < 0 ? 0u - uint(x) : uint(x);
    int excess = findMSB(size) - 23;
    if (excess > 0) size = shift_rounding(size, excess) << excess;
    return x < 0 ? -float(size) : float(size);
}
