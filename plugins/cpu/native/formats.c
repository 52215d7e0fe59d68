// How a file stores each block type. Each structure is bytes alone, so it needs no alignment.
#include "formats.h"

typedef uint8_t half[2];

enum { F16_SIGN = 0x8000 };

OD_INLINE uint16_t half_bits(const half h) { return (uint16_t)(h[0] | h[1] << 8); }

// Bit i of `bits` is the fifth bit of code i.
OD_INLINE void add_fifth_bits(uint8_t *codes, const uint8_t bits[4]) {
    static const uint8_t nibbles[16][4] = {
        {0, 0, 0, 0},   {16, 0, 0, 0},   {0, 16, 0, 0},   {16, 16, 0, 0},
        {0, 0, 16, 0},  {16, 0, 16, 0},  {0, 16, 16, 0},  {16, 16, 16, 0},
        {0, 0, 0, 16},  {16, 0, 0, 16},  {0, 16, 0, 16},  {16, 16, 0, 16},
        {0, 0, 16, 16}, {16, 0, 16, 16}, {0, 16, 16, 16}, {16, 16, 16, 16}};
    for (int i = 0; i < BLOCK / 4; i++) {
        char *four = (char *)codes + 4 * i;
        const uint8_t *fifths = nibbles[bits[i / 2] >> i % 2 * 4 & 0xF];
        store_i32(four, load_i32(four) | load_i32((const char *)fifths));
    }
}

// Eight scales and eight mins of six bits. The first four of each have a byte, whose top two bits
// complete the last four, which share the last four bytes.
OD_INLINE void read_scales_and_mins(od_block *b, const uint8_t bytes[12]) {
    for (int i = 0; i < 4; i++) {
        b->scales[i] = bytes[i] & 0x3F;
        b->mins[i] = bytes[i + 4] & 0x3F;
        b->scales[i + 4] = (int8_t)((bytes[i + 8] & 0xF) | bytes[i] >> 6 << 4);
        b->mins[i + 4] = (int8_t)(bytes[i + 8] >> 4 | bytes[i + 4] >> 6 << 4);
    }
}

typedef struct {
    half d;
    uint8_t codes[32];
} stored_q8_0;

OD_INLINE void unpack_q8_0(od_block *b, const stored_q8_0 *s) {
    b->d = half_bits(s->d);
    memcpy(b->codes, s->codes, BLOCK);
}

typedef struct {
    half d;
    uint8_t codes[16];
} stored_q4_0, stored_iq4_nl;

OD_INLINE void unpack_q4_0(od_block *b, const stored_q4_0 *s) {
    b->d = half_bits(s->d);
    spread(b->codes, BLOCK, 0, s->codes, 4, 16);
}

OD_INLINE void unpack_iq4_nl(od_block *b, const stored_iq4_nl *s) { unpack_q4_0(b, s); }

typedef struct {
    half d, m;
    uint8_t codes[16];
} stored_q4_1;

OD_INLINE void unpack_q4_1(od_block *b, const stored_q4_1 *s) {
    b->d = half_bits(s->d);
    b->m = half_bits(s->m);
    spread(b->codes, BLOCK, 0, s->codes, 4, 16);
}

typedef struct {
    half d;
    uint8_t high[4], low[16];
} stored_q5_0;

OD_INLINE void unpack_q5_0(od_block *b, const stored_q5_0 *s) {
    b->d = half_bits(s->d);
    spread(b->codes, BLOCK, 0, s->low, 4, 16);
    add_fifth_bits(b->codes, s->high);
}

typedef struct {
    half d, m;
    uint8_t high[4], low[16];
} stored_q5_1;

OD_INLINE void unpack_q5_1(od_block *b, const stored_q5_1 *s) {
    b->d = half_bits(s->d);
    b->m = half_bits(s->m);
    spread(b->codes, BLOCK, 0, s->low, 4, 16);
    add_fifth_bits(b->codes, s->high);
}

typedef struct {
    uint8_t exponent, codes[16];
} stored_mxfp4;

OD_INLINE void unpack_mxfp4(od_block *b, const stored_mxfp4 *s) {
    b->d = s->exponent;
    spread(b->codes, BLOCK, 0, s->codes, 4, 16);
}

typedef struct {
    uint8_t scales_and_mins[16], codes[64];
    half d, minus_m;
} stored_q2_k;

OD_INLINE void unpack_q2_k(od_block *b, const stored_q2_k *s) {
    b->d = half_bits(s->d);
    b->m = half_bits(s->minus_m) ^ F16_SIGN;
    for (int i = 0; i < 16; i++) {
        b->scales[i] = s->scales_and_mins[i] & 0xF;
        b->mins[i] = (int8_t)(s->scales_and_mins[i] >> 4);
    }
    spread(b->codes, SUPERBLOCK, 0, s->codes, 2, 32);
}

typedef struct {
    uint8_t high[32], low[64], scales_low[8], scales_high[4];
    half d;
} stored_q3_k;

OD_INLINE void unpack_q3_k(od_block *b, const stored_q3_k *s) {
    uint8_t scales[16];
    b->d = half_bits(s->d);
    spread(scales, 16, 0, s->scales_low, 4, 8);
    spread(scales, 16, 4, s->scales_high, 2, 4);
    for (int i = 0; i < 16; i++) b->scales[i] = (int8_t)(scales[i] - SIX_BIT_ZERO);
    spread(b->codes, SUPERBLOCK, 0, s->low, 2, 32);
    spread(b->codes, SUPERBLOCK, 2, s->high, 1, 32);
}

typedef struct {
    half d, minus_m;
    uint8_t scales_and_mins[12], codes[128];
} stored_q4_k;

OD_INLINE void unpack_q4_k(od_block *b, const stored_q4_k *s) {
    b->d = half_bits(s->d);
    b->m = half_bits(s->minus_m) ^ F16_SIGN;
    read_scales_and_mins(b, s->scales_and_mins);
    spread(b->codes, SUPERBLOCK, 0, s->codes, 4, 32);
}

typedef struct {
    half d, minus_m;
    uint8_t scales_and_mins[12], high[32], low[128];
} stored_q5_k;

OD_INLINE void unpack_q5_k(od_block *b, const stored_q5_k *s) {
    b->d = half_bits(s->d);
    b->m = half_bits(s->minus_m) ^ F16_SIGN;
    read_scales_and_mins(b, s->scales_and_mins);
    spread(b->codes, SUPERBLOCK, 0, s->low, 4, 32);
    spread(b->codes, SUPERBLOCK, 4, s->high, 1, 32);
}

typedef struct {
    uint8_t low[128], high[64], scales[16];
    half d;
} stored_q6_k;

OD_INLINE void unpack_q6_k(od_block *b, const stored_q6_k *s) {
    b->d = half_bits(s->d);
    memcpy(b->scales, s->scales, sizeof s->scales);
    spread(b->codes, SUPERBLOCK, 0, s->low, 4, 64);
    spread(b->codes, SUPERBLOCK, 4, s->high, 2, 32);
}

typedef struct {
    half d;
    uint8_t scales_high[2], scales_low[4], codes[128];
} stored_iq4_xs;

OD_INLINE void unpack_iq4_xs(od_block *b, const stored_iq4_xs *s) {
    uint8_t scales[8];
    b->d = half_bits(s->d);
    spread(scales, 8, 0, s->scales_low, 4, 1);
    spread(scales, 8, 4, s->scales_high, 2, 1);
    for (int i = 0; i < 8; i++) b->scales[i] = (int8_t)(scales[i] - SIX_BIT_ZERO);
    spread(b->codes, SUPERBLOCK, 0, s->codes, 4, 16);
}

typedef struct {
    uint8_t codes[64];
    half d;
} stored_tq2_0;

OD_INLINE void unpack_tq2_0(od_block *b, const stored_tq2_0 *s) {
    b->d = half_bits(s->d);
    spread(b->codes, SUPERBLOCK, 0, s->codes, 2, 32);
}

// Each of `width` bytes is a fraction of 256, whose first digits in base 3 are codes `width` apart.
OD_INLINE void read_ternary(uint8_t *codes, const uint8_t *bytes, int width, int digits) {
    for (int digit = 0, power = 1; digit < digits; digit++, power *= 3) {
        for (int i = 0; i < width; i++) {
            codes[digit * width + i] = (uint8_t)((uint8_t)(bytes[i] * power) * 3 >> 8);
        }
    }
}

typedef struct {
    uint8_t first[32], second[16], third[4];
    half d;
} stored_tq1_0;

OD_INLINE void unpack_tq1_0(od_block *b, const stored_tq1_0 *s) {
    b->d = half_bits(s->d);
    read_ternary(b->codes, s->first, 32, 5);
    read_ternary(b->codes + 5 * 32, s->second, 16, 5);
    read_ternary(b->codes + 5 * 48, s->third, 4, 4);
}

typedef struct {
    uint8_t scales[4], codes[32];
} stored_nvfp4;

// Its scales are unsigned E4M3, whose NaN counts as 0. As bits of an f16 they are 256 times too
// small, and the levels are twice too large, which d makes up for.
OD_INLINE void unpack_nvfp4(od_block *b, const stored_nvfp4 *s) {
    enum { F16_128 = 0x5800, E4M3_NAN = 0x7F };
    b->d = F16_128;
    for (int i = 0; i < 4; i++) b->scales[i] = s->scales[i] == E4M3_NAN ? 0 : s->scales[i] & 0x7F;
    spread(b->codes, OD_nvfp4_BLOCK, 0, s->codes, 4, 8);
}

OD_BLOCK_TYPES(OD_CHECK_SIZE)

#define OD_UNPACK(name)                                                                            \
    case OD_##name:                                                                                \
        for (int64_t i = 0; i < count; i++) {                                                      \
            unpack_##name(blocks + i, (const stored_##name *)(data + i * stride));                 \
        }                                                                                          \
        break;

void unpack_blocks(od_block *blocks, int type, const char *data, int64_t stride, int64_t count) {
    switch (type) { OD_BLOCK_TYPES(OD_UNPACK) }
}
