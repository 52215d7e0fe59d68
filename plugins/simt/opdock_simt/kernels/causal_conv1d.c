// A thread takes one channel of one token. `shape` is [tokens, channels].
//
// A run's first tokens read its source, so a store that may land there waits for a `late` launch.

#include "recurrent.h"

KERNEL void causal_conv1d(GRID, TABLE(sources), TABLE(targets), VIEW(x), VIEW(weight), VIEW(slots),
                          VIEW(out), Shape shape, i32 taps, i32 late) {
    OPEN(x);
    OPEN(weight);
    OPEN(slots);
    OPEN(out);
    i64 token = THREAD;
    const i64 channel = peel(&token, shape.n3);
    if (token >= shape.n2) return;

    // The token's inputs are the last `stored` of its source, and then those of its run.
    i64 start = token;
    while (start > 0 && token - start < taps - 1 && SOURCE(start) == CONTINUE) start--;
    const i32 stored = taps - 1 - (token - start);
    const i32 source = stored ? SOURCE(start) : CONTINUE, target = TARGET(token);
    const bool stores_late = !stored || source == target;
    if (late ? !stores_late || !IN_WINDOW(targets, target) : !ANSWERS_FOR(sources, source)) return;

    const bool loads = IN_WINDOW(sources, source);
    const bool stores = stores_late == (late != 0) && IN_WINDOW(targets, target);
    const Address from = TABLE_ROW(sources, loads ? source : sources.first) + channel * sources.s3;
    const Address to = TABLE_ROW(targets, stores ? target : targets.first) + channel * targets.s3;
    float sum = 0.0f;
    for (i32 tap = 0; tap < taps; tap++) {
        float input = 0.0f;
        if (tap >= stored)
            input = ENTRY(float, x, start + tap - stored, channel);
        else if (loads)
            input = AT(float, from + (token - start + tap) * sources.s2);
        sum += input * ENTRY(float, weight, channel, tap);
        if (stores && tap > 0) AT(float, to + (tap - 1) * targets.s2) = input;
    }
    if (!late) ENTRY(float, out, token, channel) = sum;
}
