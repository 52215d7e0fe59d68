// The IQ1, IQ2 and IQ3 types, whose codes each pick several levels from a grid. An element is
//
//   d * unit * (2 * scales[its span] + 1) * (its level in grid[its index], with its sign)
//
// IQ1 has no signs. There an index's top bit lowers the levels, which are 8 * {-1, 0, 1} + 1, by 2.
//
// A panel keeps the indices, in about the bytes of the file. A matmul expands a stretch of it into
// a panel of the type `expanded`, and multiplies by that. For each superblock a panel has
//
//   d        [16 rows] f16
//   scales   [spans][16 rows] of four bits, as one run that `spread` reads
//   indices  [indices][16 rows] low bytes, and then their high bits as one run
//   signs    for each 32 elements, a plane of one bit (see panels.h)
#pragma once

#include "formats.h"
#include "panel_vector.h"

enum { MAX_INDICES = SUPERBLOCK / 4 };

typedef struct {
    int width, span; // The elements that share an index, and those that share a scale.
    int high_bits;   // The bits of an index beyond eight.
    bool has_signs;
    float unit;
} od_codebook;

// clang-format off
static const od_codebook CODEBOOKS[OD_FORMAT_COUNT] = {
    //            width span high  signs   unit
    [OD_iq1_s]   = {  8,  32,  4,  false,  1.0f / 8},
    [OD_iq1_m]   = {  8,  16,  4,  false,  1.0f / 8},
    [OD_iq2_xxs] = {  8,  32,  0,  true,   1.0f / 8},
    [OD_iq2_xs]  = {  8,  16,  1,  true,   1.0f / 8},
    [OD_iq2_s]   = {  8,  16,  2,  true,   1.0f / 8},
    [OD_iq3_xxs] = {  4,  32,  0,  true,   1.0f / 4},
    [OD_iq3_s]   = {  4,  32,  1,  true,   1},
};
// clang-format on

OD_INLINE bool has_codebook(int type) { return CODEBOOKS[type].width != 0; }

OD_INLINE bool is_block_type(int type) { return FORMATS[type].size != 0 || has_codebook(type); }

// One superblock of any of these types.
typedef struct {
    uint16_t d, indices[MAX_INDICES];
    uint8_t scales[MAX_SPANS];
    uint32_t signs[SUPERBLOCK / BLOCK]; // A bit for each element, which is set if it is negative.
} od_indexed_block;

// Reads a superblock as a file stores it.
void unpack_indexed_block(od_indexed_block *block, int type, const char *data);

// The values of a superblock that a file stores at `data`.
void decode_indexed_block(float values[SUPERBLOCK], int type, const char *data);

// The bytes of one superblock of a panel.
int64_t indexed_panel_bytes(int type);

// Writes one superblock of a panel, from those of up to sixteen rows, which are `stride` apart.
void pack_indexed_panel(char *panel, int type, const char *data, int64_t stride, int64_t rows);

// One superblock of a panel of the type `expanded`, as panels.h lays it out.
typedef struct {
    _Alignas(CACHE_LINE) float d[PANEL];
    uint8_t scales[MAX_SPANS][PANEL];
    uint32_t levels[SUPERBLOCK / 4 * PANEL];
} expanded_superblock;

// Expands `k` terms of a panel.
void expand_panel(expanded_superblock *expanded, int type, const char *panel, int64_t k);
