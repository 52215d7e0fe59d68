// `quantize`, which comes before a matmul with block weights and writes its rows as int8 blocks.
#include "cache_blocks.h"
#include "int8_matmul.h"

// Gives the sum of the quants in each half of the block, and sets the fields that come of those.
OD_INLINE void sum_quants(int halves[2], int8_block *a) {
#ifdef OD_AVX2
    int16_t pairs[2][2];
    __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), load_32_bytes(a->quants));
    sums = _mm256_add_epi16(sums, _mm256_srli_si256(sums, 8));
    sums = _mm256_add_epi16(sums, _mm256_srli_si256(sums, 4));
    store_i32((char *)pairs[0], _mm256_extract_epi32(sums, 0));
    store_i32((char *)pairs[1], _mm256_extract_epi32(sums, 4));
    for (int i = 0; i < 2; i++) halves[i] = pairs[i][0] + pairs[i][1];
#ifdef OD_AVX512
    for (int i = 0; i < 2; i++) a->half_starts[i] = -BIAS * halves[i];
    a->start = -BIAS * (halves[0] + halves[1]);
#else
    memcpy(a->half_pairs, pairs, sizeof pairs);
    for (int i = 0; i < 2; i++)
        a->usual_start[i] = (int16_t)(-USUAL_ZERO * (pairs[0][i] + pairs[1][i]));
#endif
#else
    halves[0] = halves[1] = 0;
    for (int i = 0; i < BLOCK; i++) halves[i / HALF_BLOCK] += a->quants[i];
#endif
}

static void quantize_row(const od_task *task, int64_t row) {
    const float smallest =
        Q8_LARGEST * 0x1p-126f; // Below it the scale is subnormal, and may flush.
    od_row x = row_of(&task->in[0], row);
    int8_block *a = (int8_block *)task->prepared + row * (x.length / BLOCK);
    for (int64_t at = 0; at < x.length; at += BLOCK, a++) {
        vf values[BLOCK / LANES];
        float largest = load_block(values, x, at); // If it is NaN, the results must be too.
        for (int i = 0; i < BLOCK / LANES; i++) {
            values[i] =
                largest >= smallest ? vf_mul(values[i], vf_splat(Q8_LARGEST / largest)) : vf_zero();
        }
        vf_store_i8(a->quants, values);
        a->scale = largest / Q8_LARGEST;
        int halves[2];
        sum_quants(halves, a);
        a->first_half_sum = a->scale * (float)halves[0];
        a->sum = a->scale * (float)(halves[0] + halves[1]);
    }
}
OD_ROW_KERNEL(quantize, in[0]);
