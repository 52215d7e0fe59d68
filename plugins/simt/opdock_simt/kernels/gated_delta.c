// A block keeps COLUMNS columns of one head's state in registers, through every run that starts at
// a token of its lane. A thread has OWN neighbouring rows of one column, of DEPTH in all.
//
// `shape` is [lanes, tokens, heads, width].

#include "recurrent.h"

#define COLUMNS 32
#define PARTS (THREADS / COLUMNS)
#define OWN (DEPTH / PARTS)

// The sum over a column's threads.
DEVICE float column_sum(LOCAL float *parts, float x) {
    parts[thread_index()] = x;
    sync_block();
    float sum = 0.0f;
    UNROLL for (i32 part = 0; part < PARTS; part++) sum +=
        parts[part * COLUMNS + thread_index() % COLUMNS];
    return sum;
}

KERNEL void gated_delta(GRID, TABLE(sources), TABLE(targets), VIEW(q), VIEW(k), VIEW(v),
                        VIEW(decay), VIEW(beta), VIEW(slots), VIEW(out), Shape shape, i32 depth,
                        i32 key_heads, i32 grouped) {
    SHARED float key[DEPTH];
    SHARED float query[DEPTH];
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
    i64 lane = BLOCK;
    const i64 column = COLUMNS * peel(&lane, CEIL_DIV(shape.n3, COLUMNS)) + thread % COLUMNS;
    const i64 head = peel(&lane, shape.n2), top_row = head * depth + first;
    const i64 key_head = grouped ? head / (shape.n2 / key_heads) : head % key_heads;
    const bool live = column < shape.n3;
    const i32 own_rows = live ? depth - first : 0;

    for (i64 start = lane; start < shape.n1; start += shape.n0) {
        const i32 source = SOURCE(start);
        i64 stop = start;
        if ((start == 0 || source != CONTINUE) && ANSWERS_FOR(sources, source)) stop++;

        float state[OWN] = {0};
        if (IN_WINDOW(sources, source)) {
            Address at = SHARED_ROW(sources, source_segments, source) + top_row * sources.s2 +
                         column * sources.s3;
            UNROLL for (i32 i = 0; i < OWN; i++, at += sources.s2) {
                if (i < own_rows) state[i] = AT(float, at);
            }
        }
        for (i64 token = start; token < stop; token++) {
            for (i32 at = thread; at < DEPTH; at += THREADS) {
                key[at] = at < depth ? ELEMENT(float, row_at(k, token, key_head), at) : 0.0f;
                query[at] = at < depth ? ELEMENT(float, row_at(q, token, key_head), at) : 0.0f;
            }
            const float kept = exp(ENTRY(float, decay, token, head));
            const float rate = ENTRY(float, beta, token, head);
            const float value = live ? ELEMENT(float, row_at(v, token, head), column) : 0.0f;
            const i32 target = TARGET(token);
            if (stop < shape.n1 && SOURCE(stop) == CONTINUE) stop++;
            sync_block();

            float recalled = 0.0f, answer = 0.0f;
            UNROLL for (i32 i = 0; i < OWN; i++) {
                state[i] *= kept;
                recalled += key[first + i] * state[i];
            }
            const float change = rate * (value - column_sum(recalls, recalled));
            UNROLL for (i32 i = 0; i < OWN; i++) {
                state[i] += key[first + i] * change;
                answer += query[first + i] * state[i];
            }
            answer = column_sum(answers, answer);
            if (live && first == 0) ELEMENT(float, row_at(out, token, head), column) = answer;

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
