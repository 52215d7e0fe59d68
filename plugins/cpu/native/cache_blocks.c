// Quantizes keys and values into a cache.
#include "cache_blocks.h"

#include <float.h>

// Multiplies by 1 / d. Where that might not be finite the stored d is 0 or NaN, and any codes do.
static void divide(float values[BLOCK], float d) {
    bool usable = fabsf(d) >= FLT_MIN;
    for (int i = 0; i < BLOCK; i++) values[i] = usable ? values[i] * (1 / d) : 0;
}

static float encode_q8_0(char *codes, float values[BLOCK], float largest) {
    const float just_under_half = 0x1.fffffep-2f; // So that only a true half rounds away from zero.
    float d = largest / Q8_LARGEST;
    divide(values, d);
    for (int i = 0; i < BLOCK; i++) {
        codes[i] = (char)(int)(values[i] + copysignf(just_under_half, values[i]));
    }
    return d;
}

static float encode_q4_0(char *codes, float values[BLOCK], float largest) {
    int first = 0;
    while (fabsf(values[first]) < largest) first++;
    float d = copysignf(largest, values[first]) / -Q4_ZERO;
    divide(values, d);
    uint8_t wide[BLOCK];
    for (int i = 0; i < BLOCK; i++) {
        int code = (int)(values[i] + (Q4_ZERO + 0.5f));
        wide[i] = (uint8_t)(code < Q4_LARGEST_CODE ? code : Q4_LARGEST_CODE);
    }
    for (int i = 0; i < HALF_BLOCK; i++) codes[i] = (char)(wide[i] | wide[i + HALF_BLOCK] << 4);
    return d;
}

void encode_cache_block(char *block, int type, od_row x, int64_t at) {
    vf loaded[BLOCK / LANES];
    float values[BLOCK], largest = load_block(loaded, x, at);
    memcpy(values, loaded, sizeof values);
    float d = type == OD_q8_0 ? encode_q8_0(block + D_BYTES, values, largest)
                              : encode_q4_0(block + D_BYTES, values, largest);
    store_u16(block, to_f16(d));
}
