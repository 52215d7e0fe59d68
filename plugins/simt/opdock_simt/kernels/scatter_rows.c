// A thread takes a run of one head of a row. The shape is that of `rows`.

#include "cache.h"
#include "tables.h"

KERNEL void scatter_rows(GRID, TABLE(table), VIEW(ids), VIEW(rows), Shape shape) {
    OPEN(ids);
    OPEN(rows);
    i64 index = THREAD;
    const i64 run = peel(&index, CEIL_DIV(shape.n3, RUN)), head = peel(&index, shape.n2);
    if (index >= shape.n1) return;
    const i32 id = ENTRY(i32, ids, 0, index);
    if (!IN_WINDOW(table, id)) return;

    const Row source = row_at(rows, index, head);
    const Row target = ROW_IN(table, TABLE_ROW(table, id) + head * table.s2);
    float values[RUN];
    UNROLL for (i32 i = 0; i < RUN; i += 4) load4(source, run * RUN + i, shape.n3, values + i);
    store_run(target, run, shape.n3, values);
}
