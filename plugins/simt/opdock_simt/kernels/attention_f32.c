// The attention kernel for a prefill with no matrix units, and for rows that suit no other.

#include "attention_f32.h"

KERNEL void attention_f32(ATTENTION_PARAMETERS) {
    SHARED Directory directory;
    SHARED Tile tile;
    OPEN_ATTENTION(call, directory);
    const Task task = take_task(&call, &directory, BLOCK);
    if (task.rows) attend_in_f32(&call, &directory, &tile, task, 0, TILE_CELLS);
}
