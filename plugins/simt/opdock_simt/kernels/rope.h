// The turn that RoPE gives one pair of a head's elements.

#include "views.h"

typedef struct {
    i64 first, second; // The places of the two elements.
    float cosine, sine;
} Turn;

DEVICE Turn find_turn(View cosines, View sines, i64 token, i64 pair, i64 pairs, bool adjacent) {
    Turn turn;
    turn.first = adjacent ? 2 * pair : pair, turn.second = turn.first + (adjacent ? 1 : pairs);
    turn.cosine = ENTRY(float, cosines, token, pair), turn.sine = ENTRY(float, sines, token, pair);
    return turn;
}

DEVICE void apply_turn(Turn turn, float *first, float *second) {
    const float a = *first, b = *second;
    *first = a * turn.cosine - b * turn.sine;
    *second = a * turn.sine + b * turn.cosine;
}
