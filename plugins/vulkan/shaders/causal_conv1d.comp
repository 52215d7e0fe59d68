// A causal convolution in two passes. In the first, one thread for each run and channel takes the
// tokens that reach back into the run's state. Only then may the other tokens, which are DEEP and
// have a thread each, overwrite that state.
#version 460
#include "kernel.glsl"

#include "table.glsl"

CONSTANT(1) uint TAPS = 4;
CONSTANT(2) bool DEEP = false;

ARGUMENTS {
    Table states;
    Tensor x, weight, slots, result;
    uvec4 shape; // [1, 1, tokens, channels]
};
INPUT(1, float, x);
INPUT(2, float, weight);
INPUT(3, int, slots);
OUTPUT(4, float, result);

#include "each.glsl"
#include "runs.glsl"

float window[TAPS]; // Oldest first. Between tokens, all but the first are the state.

void advance(uint t, uint channel) {
    float sum = 0;
    UNROLL for (uint i = 0; i < TAPS; i++) {
        window[i] = i + 1 < TAPS ? window[min(i + 1, TAPS - 1)] : AT(x, uvec2(t, channel));
        sum += window[i] * AT(weight, uvec2(channel, i));
    }
    AT(result, uvec2(t, channel)) = sum;
    int target = target_of(t);
    if (!holds(states, target)) return;
    UNROLL for (uint i = 1; i < TAPS; i++) {
        store_f32(table_row(states, target, i - 1), channel, window[i]);
    }
}

void each(uvec4 index) {
    uint t = index.z, channel = index.w;
    if (DEEP) {
        UNROLL for (uint back = 1; back < TAPS; back++) {
            if (starts_run(t + 1 - back)) return;
            window[TAPS - back] = AT(x, uvec2(t - back, channel));
        }
        advance(t, channel);
    } else if (starts_run(t)) {
        int source = source_of(t);
        UNROLL for (uint i = 1; i < TAPS; i++) {
            window[i] =
                holds(states, source) ? load_f32(table_row(states, source, i - 1), channel) : 0;
        }
        uint stop = min(t + TAPS - 1, shape.z);
        do {
            advance(t++, channel);
        } while (t < stop && !starts_run(t));
    }
}
