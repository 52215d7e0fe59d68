// What the attention kernels leave for `join_splits`. `planning/attention.py` lays it out.
//
// A bundle is a few neighbouring tokens, whose contexts are split alike. For each head, a split
// leaves its weighted sums of values, and two totals: its top score and its total weight. A
// bundle's first split has its sums in `out`. Any others take spare places in the workspace, which
// the bundles share out by their real lengths.

#include "views.h"

typedef struct {
    i64 totals, sums; // Offsets in the workspace, which starts with a Division for each bundle.
    i32 tokens, heads, width;
    i32 slabs;  // The blocks that share a head's columns. Each keeps totals of its own.
    i32 bundle; // The tokens in a bundle.
    i32 spare;  // The spare places for each THREADS bundles.
} Splits;

typedef struct {
    i32 count, first_spare;
} Division;

#define DIVISION(space, bundle) ((GLOBAL Division *)(space).data)[bundle]
#define TOP(totals) ((GLOBAL float *)as_global(totals))[0]
#define TOTAL(totals) ((GLOBAL float *)as_global(totals))[1]

// The row of a head in the spare places, for any split but the first.
DEVICE i64 spare_row(Splits splits, Division division, i32 split, i32 token, i32 head) {
    const i64 place = division.first_spare + split - 1;
    return (place * splits.bundle + token % splits.bundle) * splits.heads + head;
}

DEVICE Row split_sums(View out, View space, Splits splits, Division division, i32 split, i32 token,
                      i32 head) {
    if (split == 0) return row_at(out, token, head);
    const i64 first = spare_row(splits, division, split, token, head) * splits.width;
    return make_row(space.data + splits.sums + 4 * first, 4, out.type, false);
}

DEVICE Address split_totals(View space, Splits splits, Division division, i32 split, i32 token,
                            i32 head) {
    const i64 row = split == 0 ? (i64)token * splits.heads + head
                               : (i64)splits.tokens * splits.heads +
                                     spare_row(splits, division, split, token, head);
    return space.data + splits.totals + 8 * row * splits.slabs;
}
