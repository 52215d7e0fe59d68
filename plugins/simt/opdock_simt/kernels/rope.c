// A thread turns one of a head's `pairs`, or copies one of the elements after them.

#include "views.h"

KERNEL void rope(GRID, VIEW(x), VIEW(cosines), VIEW(sines), VIEW(out), Shape shape, i64 pairs,
                 i32 adjacent) {
    OPEN(x);
    OPEN(cosines);
    OPEN(sines);
    OPEN(out);
    i64 token = THREAD;
    const i64 pair = peel(&token, shape.n3 - pairs), head = peel(&token, shape.n2);
    if (token >= shape.n1) return;

    const Row source = row_at(x, token, head), target = row_at(out, token, head);
    if (pair >= pairs) {
        ELEMENT(float, target, pairs + pair) = ELEMENT(float, source, pairs + pair);
        return;
    }
    const i64 first = adjacent ? 2 * pair : pair, second = adjacent ? first + 1 : first + pairs;
    const float a = ELEMENT(float, source, first), b = ELEMENT(float, source, second);
    const float cosine = ENTRY(float, cosines, token, pair),
                sine = ENTRY(float, sines, token, pair);
    ELEMENT(float, target, first) = a * cosine - b * sine;
    ELEMENT(float, target, second) = a * sine + b * cosine;
}
