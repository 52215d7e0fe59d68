// Merges each `fan_in` lists into one. A thread takes an entry, whose rank grows by those that beat
// it in the other lists, and leaves once that is past `k`.

#include "ranking.h"

// The lists that a thread searches together, so that their loads overlap. It divides `fan_in`.
#define TOGETHER 8

// `shape` is that of the old lists, each of which has `size` entries, but for a row's last.
KERNEL void top_k_merge(GRID, VIEW(old_values), VIEW(old_indices), VIEW(values), VIEW(indices),
                        Shape shape, i64 k, i64 size, i32 fan_in) {
    OPEN(old_values);
    OPEN(old_indices);
    OPEN(values);
    OPEN(indices);
    i64 index = THREAD;
    const u32 entries = shape.n3, entry = peel(&index, entries), own = entry / (u32)size;
    const Place place = place_of(shape, index);
    if (place.i0 >= shape.n0) return;

    const Row row = row_of(old_values, place);
    const u32 bits = ELEMENT(u32, row, entry), order = order_of(bits);
    u32 rank = entry - own * size, widest = 1;
    while (widest <= size / 2) widest *= 2;

    const u32 first = own / fan_in * fan_in, stop = MIN(first + fan_in, CEIL_DIV(entries, size));
    for (u32 list = first; list < stop && rank < k; list += TOGETHER) {
        u32 ahead[TOGETHER] = {0};
        for (u32 step = widest; step; step /= 2) {
            UNROLL for (u32 i = 0; i < TOGETHER; i++) {
                const i64 probe = (list + i) * size + ahead[i] + step - 1;
                const u32 other = order_of(ELEMENT(u32, row, MIN(probe, entries - 1)));
                const bool beats =
                    other >= order + (list + i > own); // The earlier list wins a tie.
                const bool inside = (ahead[i] + step <= size) & (probe < entries);
                ahead[i] += (beats & inside) ? step : 0;
            }
        }
        UNROLL for (u32 i = 0; i < TOGETHER; i++) rank += list + i == own ? 0 : ahead[i];
    }
    if (rank < k) {
        const i64 to = own / fan_in * MIN(k, fan_in * size) + rank;
        ELEMENT(u32, row_of(values, place), to) = bits;
        ELEMENT(i32, row_of(indices, place), to) = ELEMENT(i32, row_of(old_indices, place), entry);
    }
}
