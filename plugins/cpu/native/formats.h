// GGUF's block types, described alike, so that no kernel knows one by name. An element's value is
//
//   d * scales[its span] * (level(its code) - zero) + m * mins[its span]
//
// A simple type has 32 elements to each d and m, and no scales or mins. A superblock type has 256,
// or in NVFP4 64. The types that pick their levels from a grid are in codebooks.h.
// To add a type of the core's table, name it in task.h's OD_BLOCK_TYPES, and give it a row here and
// an unpack routine in formats.c.
#pragma once

#include "scalars.h"

enum { BLOCK = 32, HALF_BLOCK = 16, SUPERBLOCK = 256, MAX_SPANS = 16, LEVELS = 16 };
enum { SIX_BIT_ZERO = 32, LARGEST_UNSIGNED = 32 };

// A type of panels alone, into which those with a codebook are expanded.
enum { OD_expanded = OD_TYPE_COUNT, OD_FORMAT_COUNT, OD_expanded_BLOCK = SUPERBLOCK };

typedef enum { D_F16, D_EXPONENT, D_F32 } d_kind; // An exponent is one byte.

typedef struct {
    int size, span;          // The elements in a block, and those that share a scale.
    int low_bits, high_bits; // A code is stored in two planes, each of 0, 1, 2, 4 or 8 bits.
    int zero;
    int largest; // The largest |level - zero|. Above 32, levels are signed and zero is 0.
    bool has_m;  // Whether the value has the second term, with m.
    d_kind d;
    int scale_bits;       // 0, 4, 6 or 8 for each scale and min. Without mins, scales are signed.
    bool float_scales;    // Whether a scale is no integer, but bits 7 to 13 of an f16.
    const int8_t *levels; // Each code's level. If null, a code is its own, as a signed byte.
} od_format;

static const int8_t IQ4_LEVELS[LEVELS] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                          1,    13,   25,  38,  53,  69,  89,  113};
// Twice the values of E2M1, and 12 more, since unsigned levels make for a faster matmul.
static const int8_t MXFP4_LEVELS[LEVELS] = {12, 13, 14, 15, 16, 18, 20, 24,
                                            12, 11, 10, 9,  8,  6,  4,  0};

#define OD_FORMAT(name, ...) [OD_##name] = {OD_##name##_BLOCK, __VA_ARGS__}

// clang-format off
static const od_format FORMATS[OD_FORMAT_COUNT] = {
    //               span low high zero largest
    OD_FORMAT(q8_0,    32,  8,   0,   0,   128, .levels = NULL),
    OD_FORMAT(q4_0,    32,  4,   0,   8,     8, .levels = NULL),
    OD_FORMAT(q4_1,    32,  4,   0,   0,    15, .has_m = true),
    OD_FORMAT(q5_0,    32,  4,   1,  16,    16, .levels = NULL),
    OD_FORMAT(q5_1,    32,  4,   1,   0,    31, .has_m = true),
    OD_FORMAT(iq4_nl,  32,  4,   0,   0,   127, .levels = IQ4_LEVELS),
    OD_FORMAT(mxfp4,   32,  4,   0,  12,    12, .levels = MXFP4_LEVELS, .d = D_EXPONENT),
    OD_FORMAT(q2_k,    16,  2,   0,   0,     3, .scale_bits = 4, .has_m = true),
    OD_FORMAT(q3_k,    16,  2,   1,   4,     4, .scale_bits = 6),
    OD_FORMAT(q4_k,    32,  4,   0,   0,    15, .scale_bits = 6, .has_m = true),
    OD_FORMAT(q5_k,    32,  4,   1,   0,    31, .scale_bits = 6, .has_m = true),
    OD_FORMAT(q6_k,    16,  4,   2,  32,    32, .scale_bits = 8),
    OD_FORMAT(iq4_xs,  32,  4,   0,   0,   127, .scale_bits = 6, .levels = IQ4_LEVELS),
    OD_FORMAT(tq1_0,   32,  2,   0,   1,     2, .levels = NULL),
    OD_FORMAT(tq2_0,   32,  2,   0,   1,     2, .levels = NULL),
    OD_FORMAT(nvfp4,   16,  4,   0,  12,    12, .scale_bits = 8, .levels = MXFP4_LEVELS,
                                                .float_scales = true),
    OD_FORMAT(expanded, 16, 8,   0,   0,    62, .scale_bits = 8, .d = D_F32),
};
// clang-format on

OD_INLINE bool is_signed(const od_format *f) { return f->largest > LARGEST_UNSIGNED; }

// The number of scales, and of mins.
OD_INLINE int span_count(const od_format *f) { return f->scale_bits ? f->size / f->span : 0; }

OD_INLINE uint16_t float_scale_bits(uint8_t scale) { return (uint16_t)(scale << 7); }

// Reads `count` fields of `bits` bits into `to`, above the `shift` bits that it already has. Each
// `width` bytes hold `width` fields in their lowest bits, the next `width` above those, and so on.
OD_INLINE void spread(uint8_t *restrict to, int count, int shift, const uint8_t *restrict from,
                      int bits, int width) {
    int layers = 8 / bits;
    OD_UNROLL
    for (int row = 0; row < count / width; row++) {
        OD_KEEP_LOOP
        for (int i = 0; i < width; i++) {
            int field = from[row / layers * width + i] >> row % layers * bits & ((1 << bits) - 1);
            to[row * width + i] = (uint8_t)((shift ? to[row * width + i] : 0) | field << shift);
        }
    }
}

// One block or superblock of any type, with a byte for each field.
typedef struct {
    uint8_t codes[SUPERBLOCK];
    int8_t scales[MAX_SPANS], mins[MAX_SPANS];
    uint32_t d; // The bits of the scale and of the minimum.
    uint16_t m;
} od_block;

// Reads `count` blocks, `stride` bytes apart, as a file stores them. It sets only the fields that
// the type has.
void unpack_blocks(od_block *blocks, int type, const char *data, int64_t stride, int64_t count);

#define OD_CHECK_SIZE(name)                                                                        \
    _Static_assert(sizeof(stored_##name) == OD_##name##_BLOCK_BYTES, "a block of " #name);
