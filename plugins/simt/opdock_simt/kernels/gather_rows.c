// A thread takes a piece of one head of a row. The shape is that of `out`.

#include "tables.h"
#include "types.h"

KERNEL void gather_rows(GRID, TABLE(table), VIEW(ids), VIEW(out), Shape shape) {
    OPEN(ids);
    OPEN(out);
    i64 index = THREAD;
    const i64 first = PIECE * peel(&index, CEIL_DIV(shape.n3, PIECE));
    const i64 head = peel(&index, shape.n2);
    if (index >= shape.n1) return;
    const i32 id = ENTRY(i32, ids, 0, index);
    if (!ANSWERS_FOR(table, id)) return;

    float values[PIECE] = {0};
    if (IN_WINDOW(table, id)) {
        load_piece(ROW_IN(table, TABLE_ROW(table, id) + head * table.s2), first, shape.n3, values);
    }
    Row target = row_at(out, index, head);
    target.type = OD_f32; // Or i32, which is stored alike.
    store_plain(target, first, shape.n3, values);
}
