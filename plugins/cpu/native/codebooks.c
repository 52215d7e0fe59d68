// Looks up the grids of the types that have a codebook, and packs and expands their panels.
#include "lookahead.h"
#include "opdock_grids.h"
#include "panels.h"

// An entry of a grid has a byte for each level. IQ1's have 128 added, so that none borrows from the
// next when the whole entry is lowered.
#define OD_LEVEL(level, codes, bits, at)                                                           \
    ((uint64_t)level((codes) >> bits * at & ((1 << bits) - 1)) << 8 * at)
#define OD_FOUR(level, codes, bits)                                                                \
    (OD_LEVEL(level, codes, bits, 0) | OD_LEVEL(level, codes, bits, 1) |                           \
     OD_LEVEL(level, codes, bits, 2) | OD_LEVEL(level, codes, bits, 3))
#define OD_EIGHT(level, codes) (OD_FOUR(level, codes, 2) | OD_FOUR(level, codes >> 8, 2) << 32)

#define OD_IQ1_BYTE(code) (128 + 8 * OD_iq1_LEVEL(code) + 1)
#define OD_IQ1(codes) OD_EIGHT(OD_IQ1_BYTE, codes),
#define OD_IQ2(codes) OD_EIGHT(OD_iq2_LEVEL, codes),
#define OD_IQ3_XXS(codes) (uint32_t)OD_FOUR(OD_iq3_xxs_LEVEL, codes, 4),
#define OD_IQ3_S(codes) (uint32_t)OD_FOUR(OD_iq3_s_LEVEL, codes, 4),

static const uint64_t IQ1[] = {OD_iq1_GRID(OD_IQ1)}, IQ2_XXS[] = {OD_iq2_xxs_GRID(OD_IQ2)},
                      IQ2_XS[] = {OD_iq2_xs_GRID(OD_IQ2)}, IQ2_S[] = {OD_iq2_s_GRID(OD_IQ2)};
static const uint32_t IQ3_XXS[] = {OD_iq3_xxs_GRID(OD_IQ3_XXS)},
                      IQ3_S[] = {OD_iq3_s_GRID(OD_IQ3_S)};

static const void *const GRIDS[OD_TYPE_COUNT] = {
    [OD_iq1_s] = IQ1,   [OD_iq1_m] = IQ1,       [OD_iq2_xxs] = IQ2_XXS, [OD_iq2_xs] = IQ2_XS,
    [OD_iq2_s] = IQ2_S, [OD_iq3_xxs] = IQ3_XXS, [OD_iq3_s] = IQ3_S};

enum { IQ1_BITS = 11, BLOCKS = SUPERBLOCK / BLOCK };

// The entry that an index picks, in the low bytes if it has only four.
OD_INLINE uint64_t entry_of(int type, unsigned index) {
    if (CODEBOOKS[type].width == GROUP) return ((const uint32_t *)GRIDS[type])[index];
    return ((const uint64_t *)GRIDS[type])[index];
}

OD_INLINE unsigned without_lowering(unsigned index) { return index & ((1u << IQ1_BITS) - 1); }

// An entry of IQ1 as signed bytes, given the high bits of its index.
OD_INLINE uint64_t lowered(uint64_t entry, uint8_t high) {
    const uint64_t ones = 0x0101010101010101;
    return (entry - (high >> (IQ1_BITS - 8) ? 2 * ones : 0)) ^ 0x80 * ones;
}

void decode_indexed_block(float values[SUPERBLOCK], int type, const char *data) {
    const od_codebook *c = &CODEBOOKS[type];
    od_indexed_block b;
    unpack_indexed_block(&b, type, data);
    for (int at = 0; at < SUPERBLOCK; at += c->width) {
        unsigned index = b.indices[at / c->width];
        uint64_t entry = entry_of(type, without_lowering(index));
        float scale = from_f16(b.d) * c->unit * (float)(2 * b.scales[at / c->span] + 1);
        if (!c->has_signs) entry = lowered(entry, (uint8_t)(index >> 8));
        for (int i = at; i < at + c->width; i++, entry >>= 8) {
            bool negative = c->has_signs && b.signs[i / BLOCK] >> i % BLOCK & 1;
            values[i] = scale * (float)(negative ? -(int8_t)entry : (int8_t)entry);
        }
    }
}

// ---- Panels -------------------------------------------------------------------------------------

// Where the fields after d start, in bytes.
typedef struct {
    int scales, low, high, signs, end;
} indexed_layout;

OD_INLINE int scales_in_panel(const od_codebook *c) { return SUPERBLOCK / c->span * PANEL; }
OD_INLINE int indices_in_panel(const od_codebook *c) { return SUPERBLOCK / c->width * PANEL; }

OD_INLINE indexed_layout indexed_layout_of(const od_codebook *c) {
    indexed_layout at = {.scales = 2 * PANEL};
    at.low = at.scales + scales_in_panel(c) / 2;
    at.high = at.low + indices_in_panel(c);
    at.signs = at.high + indices_in_panel(c) * c->high_bits / 8;
    at.end = at.signs + (c->has_signs ? BLOCKS * WORD_BYTES : 0);
    return at;
}

int64_t indexed_panel_bytes(int type) { return indexed_layout_of(&CODEBOOKS[type]).end; }

// A block's signs as its word of a plane, in which bit g of byte b is that of element 4g + b.
OD_INLINE uint32_t as_plane(uint32_t signs) {
    uint32_t word = 0;
    for (int byte = 0; byte < GROUP; byte++) {
        uint32_t bits = signs >> byte & 0x11111111;
        bits = (bits | bits >> 3) & 0x03030303;
        bits = (bits | bits >> 6) & 0x000F000F;
        word |= ((bits | bits >> 12) & 0xFF) << 8 * byte;
    }
    return word;
}

OD_INLINE void pack_as(char *panel, int type, const char *data, int64_t stride, int64_t rows) {
    const od_codebook *c = &CODEBOOKS[type];
    const indexed_layout at = indexed_layout_of(c);
    uint8_t scales[MAX_SPANS * PANEL] = {0}, high[MAX_INDICES * PANEL] = {0};
    for (int lane = 0; lane < rows; lane++) {
        od_indexed_block b;
        unpack_indexed_block(&b, type, data + lane * stride);
        store_u16(panel + 2 * lane, b.d);
        for (int i = 0; i < SUPERBLOCK / c->span; i++) scales[i * PANEL + lane] = b.scales[i];
        for (int i = 0; i < SUPERBLOCK / c->width; i++) {
            panel[at.low + i * PANEL + lane] = (char)b.indices[i];
            if (c->high_bits) high[i * PANEL + lane] = (uint8_t)(b.indices[i] >> 8);
        }
        for (int i = 0; c->has_signs && i < BLOCKS; i++) {
            store_i32(panel + at.signs + (i * PANEL + lane) * GROUP, (int32_t)as_plane(b.signs[i]));
        }
    }
    squeeze(panel + at.scales, scales, scales_in_panel(c), 0, 4);
    if (c->high_bits) squeeze(panel + at.high, high, indices_in_panel(c), 0, c->high_bits);
}

OD_INLINE void expand_scales(expanded_superblock *to, const od_codebook *c,
                             const char *restrict panel) {
    const int count = scales_in_panel(c);
    uint8_t scales[MAX_SPANS * PANEL];
    vp_store(to->d, vp_mul(vp_load_f16(panel), vp_splat(c->unit)));
    spread(scales, count, 0, (const uint8_t *)panel + indexed_layout_of(c).scales, 4, count / 2);
    for (int i = 0; i < count; i++) scales[i] = (uint8_t)(2 * scales[i] + 1);
    for (int span = 0; span < MAX_SPANS; span++) {
        memcpy(to->scales[span], scales + span * HALF_BLOCK / c->span * PANEL, PANEL);
    }
}

// Only the lookups are scalar. They come in a loop of their own, so that the others are vectors.
OD_INLINE void expand_levels(uint32_t *restrict words, int type, const uint8_t *restrict panel) {
    const od_codebook *c = &CODEBOOKS[type];
    const indexed_layout at = indexed_layout_of(c);
    const int count = indices_in_panel(c);
    uint8_t high[MAX_INDICES * PANEL];
    uint16_t indices[MAX_INDICES * PANEL];
    uint64_t entries[MAX_INDICES / 2 * PANEL];
    if (c->high_bits) {
        spread(high, count, 0, panel + at.high, c->high_bits, count * c->high_bits / 8);
        for (int i = 0; i < count; i++) {
            indices[i] = (uint16_t)without_lowering(panel[at.low + i] | high[i] << 8);
        }
    }
    OD_UNROLL
    for (int i = 0; i < count; i++) {
        uint64_t entry = entry_of(type, c->high_bits ? indices[i] : panel[at.low + i]);
        OD_KEEP_SCALAR(entry);
        if (c->width == GROUP) {
            words[i] = (uint32_t)entry;
        } else {
            entries[i] = entry;
        }
    }
    for (int i = 0; !c->has_signs && i < count; i++) entries[i] = lowered(entries[i], high[i]);
    for (int first = 0; c->width > GROUP && first < count; first += PANEL) {
        OD_KEEP_LOOP
        for (int i = first; i < first + PANEL; i++) {
            words[first + i] = (uint32_t)entries[i];
            words[first + i + PANEL] = (uint32_t)(entries[i] >> 32);
        }
    }
}

OD_INLINE void apply_signs(int8_t *restrict levels, const uint8_t *restrict signs) {
    for (int block = 0; block < BLOCKS; block++, signs += WORD_BYTES) {
        OD_UNROLL
        for (int group = 0; group < GROUPS; group++, levels += WORD_BYTES) {
            OD_KEEP_LOOP
            for (int i = 0; i < WORD_BYTES; i++) {
                levels[i] = (int8_t)(signs[i] & 1 << group ? -levels[i] : levels[i]);
            }
        }
    }
}

OD_INLINE void expand_as(expanded_superblock *to, int type, const char *panel, int64_t k) {
    const od_codebook *c = &CODEBOOKS[type];
    const indexed_layout at = indexed_layout_of(c);
    lookahead ahead = just_ahead(panel + at.end, 0);
    for (int64_t done = 0; done < k; done += SUPERBLOCK, panel += at.end, to++) {
        look_ahead(&ahead, at.end, 1, FIRST_LEVEL);
        expand_scales(to, c, panel);
        expand_levels(to->levels, type, (const uint8_t *)panel);
        if (c->has_signs) {
            apply_signs((int8_t *)to->levels, (const uint8_t *)panel + at.signs);
        }
    }
}

#define OD_PACK(name)                                                                              \
    case OD_##name: pack_as(panel, OD_##name, data, stride, rows); break;

void pack_indexed_panel(char *panel, int type, const char *data, int64_t stride, int64_t rows) {
    switch (type) { OD_CODEBOOK_TYPES(OD_PACK) }
}

#define OD_EXPAND(name)                                                                            \
    case OD_##name: expand_as(expanded, OD_##name, panel, k); break;

void expand_panel(expanded_superblock *expanded, int type, const char *panel, int64_t k) {
    switch (type) { OD_CODEBOOK_TYPES(OD_EXPAND) }
}
