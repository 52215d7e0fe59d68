// Finishes attention: joins a head's splits, adds any sink, and divides by the total weight. A
// thread takes one element of `out`, which holds the sums of the first split.

#include "activations.h"
#include "splits.h"

// The splits that a thread loads together, so that their latencies overlap.
#define TOGETHER 8

DEVICE float joined(View out, View space, Splits splits, i32 token, i32 head, i32 column,
                    float sink) {
    const Division division = DIVISION(space, token / splits.bundle);
    const Address of_first = split_totals(space, splits, division, 0, token, head);
    float top = TOP(of_first), total = TOTAL(of_first);
    float sum = ELEMENT(float, row_at(out, token, head), column);

    for (i32 first = 1; first < division.count; first += TOGETHER) {
        float tops[TOGETHER], totals[TOGETHER], sums[TOGETHER], most = top;
        UNROLL for (i32 i = 0; i < TOGETHER; i++) {
            const i32 split = MAX(MIN(first + i, division.count - 1), 1);
            const Address of_split = split_totals(space, splits, division, split, token, head);
            const Row row = split_sums(out, space, splits, division, split, token, head);
            tops[i] = TOP(of_split), totals[i] = TOTAL(of_split);
            sums[i] = ELEMENT(float, row, column);
        }
        UNROLL for (i32 i = 0; i < TOGETHER; i++) most = fmax(most, tops[i]);
        const float kept = exp(top - most);
        top = most, total *= kept, sum *= kept;
        UNROLL for (i32 i = 0; i < TOGETHER; i++) {
            const float factor = first + i < division.count ? exp(tops[i] - most) : 0.0f;
            total += factor * totals[i], sum += factor * sums[i];
        }
    }

    const float most = fmax(top, sink), kept = exp(top - most);
    // The largest weight is 1, so only a head that sees nothing sums to less than a half.
    return kept * sum / fmax(kept * total + exp(sink - most), 0.5f);
}

// With a `depth`, it also stores the result as int8 in `quantized`, whose rows are that long.
KERNEL void join_splits(GRID, VIEW(space), VIEW(sinks), VIEW(out), VIEW(quantized), Splits splits,
                        i64 depth, i32 has_sinks) {
    SHARED float results[THREADS];
    SHARED Quantizer quantizer;
    OPEN(space);
    OPEN(sinks);
    OPEN(out);
    OPEN(quantized);
    i64 token = THREAD;
    const i32 column = peel(&token, splits.width), head = peel(&token, splits.heads);
    float result = 0.0f;
    if (token < splits.tokens) {
        const float sink = has_sinks ? ENTRY(float, sinks, 0, head) : NEGATIVE_INFINITY;
        result = joined(out, space, splits, token, head, column, sink);
        ELEMENT(float, row_at(out, token, head), column) = result;
    }
    results[thread_index()] = result;
    sync_block();

    // The first quarter of the threads take four neighbours each.
    const i32 first = 4 * thread_index();
    const i64 index = BLOCK * THREADS + first;
    const i64 count = depth ? (i64)splits.tokens * splits.heads * splits.width : 0;
    float values[4];
    UNROLL for (i32 i = 0; i < 4; i++) values[i] = results[first % THREADS + i];
    store_activations(&quantizer, quantized, depth, index, first < THREADS && index < count,
                      values);
}
