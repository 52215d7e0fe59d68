// How a file stores each type that has a codebook. Each structure is bytes alone, as in formats.c.
#include "codebooks.h"

enum { BLOCKS = SUPERBLOCK / BLOCK, EIGHTS = SUPERBLOCK / 8 };

typedef uint8_t half[2], word[4];

OD_INLINE uint16_t half_at(const uint8_t *bytes) { return load_u16((const char *)bytes); }
OD_INLINE uint32_t word_at(const uint8_t *bytes) { return (uint32_t)load_i32((const char *)bytes); }

// The signs of eight elements from those of the first seven: an even number of them is negative.
OD_INLINE uint32_t with_eighth_sign(uint32_t seven) {
    uint32_t parity = seven ^ seven >> 4;
    parity ^= parity >> 2;
    return seven | ((parity ^ parity >> 1) & 1) << 7;
}

// A word with seven signs for each eight elements of a block, below its scale.
OD_INLINE void read_signs_and_scale(od_indexed_block *b, int block, uint32_t bits) {
    b->scales[block] = (uint8_t)(bits >> 28);
    b->signs[block] = 0;
    for (int i = 0; i < 4; i++) b->signs[block] |= with_eighth_sign(bits >> 7 * i & 0x7F) << 8 * i;
}

// Indices from their low bytes, and their `bits` high bits, which fill each byte from its lowest.
OD_INLINE void read_indices(od_indexed_block *b, int count, const uint8_t *low, const uint8_t *high,
                            int bits) {
    uint8_t above[MAX_INDICES];
    spread(above, count, 0, high, bits, 1);
    for (int i = 0; i < count; i++) b->indices[i] = (uint16_t)(low[i] | above[i] << 8);
}

typedef struct {
    half d;
    uint8_t low[EIGHTS];
    half blocks[BLOCKS]; // Three high bits for each index, three of scale, and the lowering bit.
} stored_iq1_s;

OD_INLINE void unpack_iq1_s(od_indexed_block *b, const stored_iq1_s *s) {
    b->d = half_at(s->d);
    for (int i = 0; i < EIGHTS; i++) {
        int bits = half_at(s->blocks[i / 4]);
        b->indices[i] = (uint16_t)(s->low[i] | (bits >> i % 4 * 3 & 7) << 8 | bits >> 15 << 11);
        b->scales[i / 4] = bits >> 12 & 7;
    }
}

typedef struct {
    uint8_t low[EIGHTS], high[EIGHTS / 2];
    half scales[4]; // Four scales of three bits, below four bits of d.
} stored_iq1_m;

OD_INLINE void unpack_iq1_m(od_indexed_block *b, const stored_iq1_m *s) {
    b->d = 0;
    for (int i = 0; i < 4; i++) b->d |= (uint16_t)(half_at(s->scales[i]) >> 12 << 4 * i);
    for (int i = 0; i < MAX_SPANS; i++) b->scales[i] = half_at(s->scales[i / 4]) >> i % 4 * 3 & 7;
    read_indices(b, EIGHTS, s->low, s->high, 4);
}

typedef struct {
    half d;
    struct {
        word indices, signs_and_scale;
    } blocks[BLOCKS];
} stored_iq2_xxs;

OD_INLINE void unpack_iq2_xxs(od_indexed_block *b, const stored_iq2_xxs *s) {
    b->d = half_at(s->d);
    for (int i = 0; i < EIGHTS; i++) b->indices[i] = s->blocks[i / 4].indices[i % 4];
    for (int i = 0; i < BLOCKS; i++) {
        read_signs_and_scale(b, i, word_at(s->blocks[i].signs_and_scale));
    }
}

typedef struct {
    half d, eights[EIGHTS]; // Nine bits of index, below seven signs.
    uint8_t scales[MAX_SPANS / 2];
} stored_iq2_xs;

OD_INLINE void unpack_iq2_xs(od_indexed_block *b, const stored_iq2_xs *s) {
    b->d = half_at(s->d);
    spread(b->scales, MAX_SPANS, 0, s->scales, 4, 1);
    memset(b->signs, 0, sizeof b->signs);
    for (int i = 0; i < EIGHTS; i++) {
        b->indices[i] = half_at(s->eights[i]) & 0x1FF;
        b->signs[i / 4] |= with_eighth_sign(half_at(s->eights[i]) >> 9) << i % 4 * 8;
    }
}

typedef struct {
    half d;
    uint8_t low[EIGHTS], signs[EIGHTS], high[EIGHTS / 4], scales[MAX_SPANS / 2];
} stored_iq2_s;

OD_INLINE void unpack_iq2_s(od_indexed_block *b, const stored_iq2_s *s) {
    b->d = half_at(s->d);
    spread(b->scales, MAX_SPANS, 0, s->scales, 4, 1);
    read_indices(b, EIGHTS, s->low, s->high, 2);
    memcpy(b->signs, s->signs, sizeof b->signs);
}

typedef struct {
    half d;
    uint8_t indices[MAX_INDICES];
    word signs_and_scales[BLOCKS];
} stored_iq3_xxs;

OD_INLINE void unpack_iq3_xxs(od_indexed_block *b, const stored_iq3_xxs *s) {
    b->d = half_at(s->d);
    for (int i = 0; i < MAX_INDICES; i++) b->indices[i] = s->indices[i];
    for (int i = 0; i < BLOCKS; i++) read_signs_and_scale(b, i, word_at(s->signs_and_scales[i]));
}

typedef struct {
    half d;
    uint8_t low[MAX_INDICES], high[MAX_INDICES / 8], signs[EIGHTS], scales[BLOCKS / 2];
} stored_iq3_s;

OD_INLINE void unpack_iq3_s(od_indexed_block *b, const stored_iq3_s *s) {
    b->d = half_at(s->d);
    spread(b->scales, BLOCKS, 0, s->scales, 4, 1);
    read_indices(b, MAX_INDICES, s->low, s->high, 1);
    memcpy(b->signs, s->signs, sizeof b->signs);
}

OD_CODEBOOK_TYPES(OD_CHECK_SIZE)

#define OD_UNPACK(name)                                                                            \
    case OD_##name: unpack_##name(block, (const stored_##name *)data); break;

void unpack_indexed_block(od_indexed_block *block, int type, const char *data) {
    switch (type) { OD_CODEBOOK_TYPES(OD_UNPACK) }
}
