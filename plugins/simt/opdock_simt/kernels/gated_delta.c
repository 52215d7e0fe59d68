// A block keeps COLUMNS columns of the heads' states in registers, through every run that starts at
// a token of its lane. A thread has OWN neighbouring rows of one column, of at most DEPTH.
//
// `shape` is [lanes, tokens, heads, width].

#include "recurrent.h"
#include "types.h"

#define PARTS (DEPTH / OWN)
#define COLUMNS (THREADS / PARTS)

// The sum over a column's threads.
DEVICE float column_sum(LOCAL float *parts, float x) {
    parts[thread_index()] = x;
    sync_block();
    float sum = 0.0f;
    UNROLL for (i32 part = 0; part < PARTS; part++) {
        sum += parts[part * COLUMNS + thread_index() % COLUMNS];
    }
    return sum;
}

// This thread's part of a key or a query.
DEVICE void load_own(Row row, i32 first, i32 depth, float values[OWN]) {
    row.type = OD_f32;
    UNROLL for (i32 i = 0; i < OWN; i++) values[i] = 0.0f;
    UNROLL for (i32 i = 0; i < OWN; i += 8) {
        if (first + i < depth) load8(row, first + i, depth, values + i);
    }
}

KERNEL void gated_delta(GRID, TABLE(sources), TABLE(targets), VIEW(q), VIEW(k), VIEW(v),
                        VIEW(decay), VIEW(beta), VIEW(slots), VIEW(out), Shape shape, i32 depth,
                        i32 key_heads, i32 grouped) {
    SHARED float recalls[THREADS];
    SHARED float answers[THREADS];
    SHARED Address source_segments[SEGMENTS];
    SHARED Address target_segments[SEGMENTS];
    SHARE_SEGMENTS(sources, source_segments);
    SHARE_SEGMENTS(targets, target_segments);
    sync_block();
    OPEN(q);
    OPEN(k);
    OPEN(v);
    OPEN(decay);
    OPEN(beta);
    OPEN(slots);
    OPEN(out);
    const i32 thread = thread_index(), first = thread / COLUMNS * OWN;
    const i64 columns = shape.n2 * shape.n3;
    i64 lane = BLOCK;
    const i64 index = COLUMNS * peel(&lane, CEIL_DIV(columns, COLUMNS)) + thread % COLUMNS;
    i64 head = MIN(index, columns - 1);
    const i64 column = peel(&head, shape.n3), top_row = head * depth + first;
    const i64 key_head = grouped ? head / (shape.n2 / key_heads) : head % key_heads;
    const i32 own_rows = index < columns ? depth - first : 0;
    // A run's outputs come from the launch that stores to its source's window. Others run it only
    // as far as its last target in theirs.
    const bool answering = sources.first == targets.first;

    for (i64 start = lane; start < shape.n1; start += shape.n0) {
        const i32 source = SOURCE(start);
        i64 stop = start;
        if ((start == 0 || source != CONTINUE) && ANSWERS_FOR(sources, source)) {
            for (i64 at = start; at < shape.n1 && (at == start || SOURCE(at) == CONTINUE); at++) {
                if (answering || IN_WINDOW(targets, TARGET(at))) stop = at + 1;
            }
        }

        float state[OWN] = {0};
        if (stop > start && IN_WINDOW(sources, source)) {
            Address at = SHARED_ROW(sources, source_segments, source) + top_row * sources.s2 +
                         column * sources.s3;
            UNROLL for (i32 i = 0; i < OWN; i++, at += sources.s2) {
                if (i < own_rows) state[i] = AT(float, at);
            }
        }
        for (i64 token = start; token < stop; token++) {
            float key[OWN], query[OWN];
            load_own(row_at(k, token, key_head), first, depth, key);
            load_own(row_at(q, token, key_head), first, depth, query);
            const float kept = exp(ENTRY(float, decay, token, head));
            const float rate = ENTRY(float, beta, token, head);
            const float value = ELEMENT(float, row_at(v, token, head), column);
            const i32 target = TARGET(token);

            float recalled = 0.0f, answer = 0.0f;
            UNROLL for (i32 i = 0; i < OWN; i++) {
                state[i] *= kept;
                recalled += key[i] * state[i];
            }
            const float change = rate * (value - column_sum(recalls, recalled));
            UNROLL for (i32 i = 0; i < OWN; i++) {
                state[i] += key[i] * change;
                answer += query[i] * state[i];
            }
            answer = column_sum(answers, answer);
            if (answering && index < columns && first == 0) {
                ELEMENT(float, row_at(out, token, head), column) = answer;
            }

            if (IN_WINDOW(targets, target)) {
                Address at = SHARED_ROW(targets, target_segments, target) + top_row * targets.s2 +
                             column * targets.s3;
                UNROLL for (i32 i = 0; i < OWN; i++, at += targets.s2) {
                    if (i < own_rows) AT(float, at) = state[i];
                }
            }
        }
    }
}
