// The gated delta rule. The columns of a state never meet, so a workgroup takes COLUMNS of one
// head through one run of tokens. They stay in registers, OWN_ROWS of one column to each thread.
#version 460
#include "kernel.glsl"

#include "table.glsl"

layout(local_size_x_id = 0) in;

CONSTANT(1) uint OWN_ROWS = 16;
const uint COLUMNS = 16;

ARGUMENTS {
    Table states;
    Tensor q, k, v, decay, beta, slots, result;
    Tensor before, after; // [heads, width, value_width]: the states where a long batch is cut
    uint tokens, heads, key_heads, width, value_width;
    bool interleaved, continued, continues;
};
INPUT(1, float, q);
INPUT(2, float, k);
INPUT(3, float, v);
INPUT(4, float, decay);
INPUT(5, float, beta);
INPUT(6, int, slots);
INPUT(7, float, before);
OUTPUT(8, float, result);
OUTPUT(9, float, after);

#include "runs.glsl"

#define FOR_ROWS UNROLL for (uint i = 0, row = first_row; i < OWN_ROWS; i++, row++)
// Loads with no branch, so that the loads of a token overlap. Past the state it gives zeros.
#define PADDED(x) mix(0.0, AT(x, uvec3(t, key_head, min(row, max(width, 1) - 1))), row < rows)

shared float partial[2][THREADS]; // A token's two sums alternate, so each needs just one barrier.

float state[OWN_ROWS];

float column_sum(const uint turn, float x) {
    partial[turn][THREAD] = x;
    barrier();
    float sum = 0;
    UNROLL for (uint at = 0; at < THREADS; at += COLUMNS) {
        sum += partial[turn][at + THREAD % COLUMNS];
    }
    return sum;
}

// The rows of a slot are evenly spaced.
Row own_column(int slot, uint head, uint column) {
    Row first = table_row(states, slot, head * width);
    uint stride = table_row(states, slot, head * width + 1).offset - first.offset;
    return Row(first.base, byte_at(first, column), stride);
}

void run(uint group) {
    uvec4 index = unravel(group, uvec4(1, tokens, heads, ceil_div(value_width, COLUMNS)));
    uint t = index.y, head = index.z;
    if (!starts_run(t)) return;
    uint key_head = interleaved ? head % key_heads : head / (heads / key_heads);
    uint column = index.w * COLUMNS + THREAD % COLUMNS, first_row = THREAD / COLUMNS * OWN_ROWS;
    uint rows = column < value_width ? width : 0;

    int source = source_of(t);
    FOR_ROWS state[i] = 0;
    if (holds(states, source)) {
        Row stored = own_column(source, head, column);
        FOR_ROWS if (row < rows) state[i] = load_f32(stored, row);
    } else if (source == CONTINUE && continued) {
        FOR_ROWS if (row < rows) state[i] = AT(before, uvec3(head, row, column));
    }

    do {
        float key[OWN_ROWS], kept = exp(AT(decay, uvec2(t, head))), recalled = 0, answer = 0;
        FOR_ROWS {
            key[i] = PADDED(k);
            state[i] *= kept;
            recalled += key[i] * state[i];
        }
        uvec3 place = uvec3(t, head, min(column, value_width - 1));
        float change = AT(beta, place.xy) * (AT(v, place) - column_sum(0, recalled));
        FOR_ROWS {
            state[i] += key[i] * change;
            answer += PADDED(q) * state[i];
        }
        answer = column_sum(1, answer);
        if (first_row == 0 && column < value_width) AT(result, place) = answer;

        int target = target_of(t);
        if (holds(states, target)) {
            Row stored = own_column(target, head, column);
            FOR_ROWS if (row < rows) store_f32(stored, row, state[i]);
        }
    } while (++t < tokens && !starts_run(t));

    if (t == tokens && continues) {
        FOR_ROWS if (row < rows) AT(after, uvec3(head, row, column)) = state[i];
    }
}
