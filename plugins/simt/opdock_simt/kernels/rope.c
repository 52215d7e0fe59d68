// A thread turns one of a head's `pairs`, or copies one of the elements after them.

#include "rope.h"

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
    const Turn turn = find_turn(cosines, sines, token, pair, pairs, adjacent);
    float a = ELEMENT(float, source, turn.first), b = ELEMENT(float, source, turn.second);
    apply_turn(turn, &a, &b);
    ELEMENT(float, target, turn.first) = a, ELEMENT(float, target, turn.second) = b;
}
