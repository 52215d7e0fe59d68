// The inner loop for block weights: int8 activations by a panel, or by two.
//
// The products of each 32 terms are summed as integers, exactly. Those sums are added in order.
#pragma once

#include "lookahead.h"
#include "panels.h"

// A tile has INT8_ROWS rows, or else up to FEW_INT8_ROWS.
#ifdef OD_AVX512
enum { INT8_ROWS = 8, BIAS = 128 };
#else
enum { INT8_ROWS = 4, USUAL_ZERO = 8 };
#endif
enum { FEW_INT8_ROWS = 4, NEVER = INT32_MAX };

// 32 activations, with the sums of quants by which this instruction set takes out a weight's zero.
typedef struct {
    int8_t quants[BLOCK];
    float scale;
#if defined(OD_AVX512)
    int32_t start, half_starts[2]; // -BIAS times the sum over the block, and over each half.
#elif defined(OD_AVX2)
    // A "pair" is the sum of the first two quants of every four, and that of the last two, which
    // is how a 32-bit lane adds up products in its two halves.
    int16_t usual_start[2];   // -USUAL_ZERO times the pair, over the whole block.
    int16_t half_pairs[2][2]; // The pair over each half of the block.
#endif
    float sum, first_half_sum; // Sums of the values, which are the quants times the scale.
} int8_block;

// A panel's codes for 32 terms, unpacked into the levels that this instruction set multiplies by.
#if defined(OD_AVX2) || defined(OD_NEON)
typedef struct {
    char levels[GROUPS][WORD_BYTES];
} wide_block;
#else
typedef struct {
    int16_t levels[PANEL][BLOCK]; // The zero is already subtracted.
} wide_block;
#endif

// Where a panel's weights for 32 terms are. `scales` is that of their first span.
typedef struct {
    const char *codes, *scales;
    bool is_wide;
    const wide_block *wide;
} block_source;

// The scales of the span that has the first or the second half of the block.
OD_INLINE const char *scales_of(block_source s, const od_format *f, int half) {
    return s.scales + (f->span == BLOCK ? 0 : half * PANEL);
}

// c[r][0:16] (+)= a[r] . panel, over `k` terms. A second stream has its panel `apart` bytes on, and
// its rows of c after the first's.
typedef struct {
    float *const *c;
    bool accumulate;
    const char *const *a; // Rows of int8 blocks.
    const char *panel;
    const wide_block *wide; // The unpacked panel, or null. It saves time, and changes no bit.
    int64_t k, apart;
    lookahead ahead;
} int8_matmul;

void multiply_int8(const int8_matmul *p, int type, int64_t rows);

// Whether unpacking a panel once repays the cost, for this many rows.
bool worth_widening(int type, int64_t rows);

void widen_panel(wide_block *wide, int type, const char *panel, int64_t k);

// `quantize` writes the rows of `a`, flattened, one after another.
OD_INLINE int64_t quantized_row_bytes(const od_view *a) {
    return a->shape[3] / BLOCK * (int64_t)sizeof(int8_block);
}
