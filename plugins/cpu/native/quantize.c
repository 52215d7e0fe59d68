// `quantize`, which comes before a product with block weights and writes its rows as int8 blocks.
#include "cache_blocks.h"
#include "int8_product.h"

// Sets `half_pairs` from the quants.
OD_INLINE void sum_pairs(int8_block *a) {
#ifdef OD_AVX2
    __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), load_32_bytes(a->quants));
    sums = _mm256_add_epi16(sums, _mm256_srli_si256(sums, 8));
    sums = _mm256_add_epi16(sums, _mm256_srli_si256(sums, 4));
    store_i32((char *)a->half_pairs[0], _mm256_extract_epi32(sums, 0));
    store_i32((char *)a->half_pairs[1], _mm256_extract_epi32(sums, 4));
#else
    memset(a->half_pairs, 0, sizeof a->half_pairs);
    for (int i = 0; i < BLOCK; i++) a->half_pairs[i / HALF_BLOCK][i % GROUP / 2] += a->quants[i];
#endif
}

static void quantize_row(const od_task *task, int64_t row) {
    const float smallest =
        Q8_LARGEST * 0x1p-126f; // Below it the scale is subnormal, and may flush.
    od_row x = row_of(&task->in[0], row);
    int8_block *a = (int8_block *)task->prepared + row * (x.length / BLOCK);
    for (int64_t at = 0; at < x.length; at += BLOCK, a++) {
        vf values[BLOCK / LANES];
        float largest = load_block(values, x, at); // If it is NaN, the products must be too.
        for (int i = 0; i < BLOCK / LANES; i++) {
            values[i] =
                largest >= smallest ? vf_mul(values[i], vf_splat(Q8_LARGEST / largest)) : vf_zero();
        }
        vf_store_i8(a->quants, values);
        a->scale = largest / Q8_LARGEST;
        sum_pairs(a);
        for (int i = 0; i < 2; i++) {
            a->usual_start[i] =
                (int16_t)(-USUAL_ZERO * (a->half_pairs[0][i] + a->half_pairs[1][i]));
        }
        int first_half = a->half_pairs[0][0] + a->half_pairs[0][1];
        a->first_half_sum = a->scale * (float)first_half;
        a->sum = a->scale * (float)(first_half + a->half_pairs[1][0] + a->half_pairs[1][1]);
    }
}
OD_ROW_KERNEL(quantize, in[0]);
