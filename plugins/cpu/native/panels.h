// Weights in panels: sixteen rows interleaved, so that each vector lane owns one output and sums
// its products in the order of k, however many rows of activations go by.
//
// A plain type is [k][16 rows] elements. A block type has, for each block or superblock, those of
// these fields that its format calls for:
//
//   d       [16 rows] f16, f32 or bytes
//   m       [16 rows] f16
//   scales  [spans][16 rows] scales and then as many mins: as bytes, or else their low four bits
//           and then any high two, each as one run that `spread` reads
//   codes   for each 32 elements, the low plane and then the high one
//
// A plane of b bits is [b words][16 rows][4 bytes]. The codes go in groups of four, one to each
// byte of a word. The groups fill the first word from its lowest bits up, and then the next.
#pragma once

#include "codebooks.h"
#include "panel_vector.h"

enum { GROUP = 4, GROUPS = BLOCK / GROUP, WORD_BYTES = PANEL * GROUP };

// Where the fields after d start, in bytes.
typedef struct {
    int m, scales, codes, end;
} panel_layout;

OD_INLINE int code_bytes(const od_format *f) { return (f->low_bits + f->high_bits) * WORD_BYTES; }

// The number of scales and mins together, in one superblock of a panel.
OD_INLINE int scale_count(const od_format *f) { return (1 + f->has_m) * span_count(f) * PANEL; }

OD_INLINE int scale_zero(const od_format *f) {
    return f->scale_bits == 6 && !f->has_m ? SIX_BIT_ZERO : 0;
}

// A superblock's scales and mins in their order, with a signed byte for each.
typedef struct {
    _Alignas(CACHE_LINE) uint8_t bytes[2 * MAX_SPANS * PANEL];
} wide_scales;

// The scales and mins at `stored` as bytes, which are in `wide` unless they were so already.
OD_INLINE const char *widen_scales(wide_scales *wide, const od_format *f, const char *stored) {
    const int count = scale_count(f);
    const uint8_t *low = (const uint8_t *)stored;
    if (f->scale_bits % 8 == 0) return stored;
    spread(wide->bytes, count, 0, low, 4, count / 2);
    if (f->scale_bits == 6) spread(wide->bytes, count, 4, low + count / 2, 2, count / 4);
    for (int i = 0; scale_zero(f) && i < count; i++) wide->bytes[i] -= SIX_BIT_ZERO;
    return (const char *)wide->bytes;
}

OD_INLINE int d_bytes(const od_format *f) { return f->d == D_F16 ? 2 : f->d == D_F32 ? 4 : 1; }

OD_INLINE panel_layout layout_of(const od_format *f) {
    panel_layout at;
    at.m = PANEL * d_bytes(f);
    at.scales = at.m + (f->has_m ? PANEL * 2 : 0);
    at.codes = at.scales + scale_count(f) * f->scale_bits / 8;
    at.end = at.codes + f->size / BLOCK * code_bytes(f);
    return at;
}

OD_INLINE int64_t panel_bytes(int type, int64_t k) {
    const od_format *f = &FORMATS[type];
    if (has_codebook(type)) return k / SUPERBLOCK * indexed_panel_bytes(type);
    return is_block_type(type) ? k / f->size * layout_of(f).end : k * PANEL * plain_size(type);
}

// Where a plane of `bits` bits keeps a group: the offset of its word, and the shift within a byte.
OD_INLINE int group_offset(int bits, int group) { return group * bits / 8 * WORD_BYTES; }
OD_INLINE int group_shift(int bits, int group) { return group * bits % 8; }

// The lowest `bits` bits of each byte of a word.
OD_INLINE uint32_t field_mask(int bits) { return ((1u << bits) - 1) * 0x01010101u; }

OD_INLINE uint32_t read_fields(const char *plane, int bits, int group) {
    uint32_t word = (uint32_t)load_i32(plane + group_offset(bits, group));
    return word >> group_shift(bits, group) & field_mask(bits);
}

// One group of codes, given its row's place in the first word.
OD_INLINE uint32_t read_group(const char *codes, const od_format *f, int group) {
    uint32_t low = read_fields(codes, f->low_bits, group);
    if (!f->high_bits) return low;
    return low | read_fields(codes + f->low_bits * WORD_BYTES, f->high_bits, group) << f->low_bits;
}

// The reverse of `spread`, for one run: `bits` bits of each of `count` bytes, from bit `lowest` up.
OD_INLINE void squeeze(char *to, const uint8_t *from, int count, int lowest, int bits) {
    int layers = 8 / bits, width = count / layers;
    for (int i = 0; i < width; i++) {
        int byte = 0;
        OD_UNROLL
        for (int layer = 0; layer < layers; layer++) {
            byte |= (from[layer * width + i] >> lowest & ((1 << bits) - 1)) << layer * bits;
        }
        to[i] = (char)byte;
    }
}

// The bytes of a matrix in panels.
int64_t od_packed_bytes(int32_t type, int64_t rows, int64_t k);

// Matrix `index` of a view's first two axes, flattened. In panels, each matrix starts a new one.
od_view matrix_at(const od_view *v, int64_t index);

// Interleaves `columns` of up to sixteen rows of matrix `b`, from row `first` on. Others are zeros.
void pack_panel(char *panel, const od_view *b, int64_t first, od_range columns);

// Reads the block or superblock of row `lane` from the fields at `data`.
void read_panel_block(od_block *block, int type, const char *data, int64_t lane);
