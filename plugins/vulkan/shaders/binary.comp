// result = KIND(a, b), on f32 or on i32
#version 460
#include "kernel.glsl"

const uint ADD = 0, SUB = 1, MUL = 2, DIV = 3, MAX = 4, MIN = 5, EQ = 6, LT = 7, LE = 8;

CONSTANT(1) uint KIND = 0;
CONSTANT(2) bool INTEGER = false;

ARGUMENTS {
    Tensor a, b, result;
    uvec4 shape;
};
INPUT(1, int, a);
INPUT(2, int, b);
OUTPUT(3, int, result);

#include "each.glsl"

#define COMBINE(x, y, bits)                                                                        \
    switch (KIND) {                                                                                \
    case ADD: return bits(x + y);                                                                  \
    case SUB: return bits(x - y);                                                                  \
    case MUL: return bits(x * y);                                                                  \
    case DIV: return bits(x / y);                                                                  \
    case MAX: return bits(max(x, y));                                                              \
    case MIN: return bits(min(x, y));                                                              \
    case EQ: return int(x == y);                                                                   \
    case LT: return int(x < y);                                                                    \
    default: return int(x <= y);                                                                   \
    }

int of_integers(int x, int y) { COMBINE(x, y, int) }
int of_floats(float x, float y) { COMBINE(x, y, floatBitsToInt) }

void each(uvec4 index) {
    int x = AT(a, index), y = AT(b, index);
    AT(result, index) =
        INTEGER ? of_integers(x, y) : of_floats(intBitsToFloat(x), intBitsToFloat(y));
}
