// What the attention kernels share: their parameters, each block's task, and the paged cache.
//
// A row is one head of one token. A task is up to ROWS rows of one KV head in one bundle, one slab
// of the columns, and one split of their contexts. A kernel defines ROWS first, and SHORTEST_SPLIT,
// the positions that are worth a block. It leaves what `splits.h` says.

#include "splits.h"
#include "tables.h"

#define MOST_CELLS 64
#define NOWHERE ((Address)0)

typedef struct {
    i32 group, depth; // The heads that share a KV head, and the elements of a key.
    i32 sequences, columns, page_size;
    i32 resume; // Whether it goes on from the launch for an earlier window of the tables.
    float scale, softcap;
} Settings;

// The keys or the values.
typedef struct {
    Row layout;
    i64 cell_pitch, head_pitch;
} Cache;

typedef struct {
    View q, pages, spans, out, space;
    Cache keys, values;
    i64 first, stop, segment_rows; // As in a Window.
    Splits splits;
    Settings settings;
} Attention;

#define ATTENTION_PARAMETERS                                                                       \
    GRID, TABLE(keys), TABLE(values), VIEW(q), VIEW(pages), VIEW(spans), VIEW(out), VIEW(space),   \
        Splits splits, Settings settings

// Makes the Attention `call` from those parameters, and starts on a block's Directory.
#define OPEN_ATTENTION(call, directory)                                                            \
    SHARE_SEGMENTS(keys, (directory).key_segments);                                                \
    SHARE_SEGMENTS(values, (directory).value_segments);                                            \
    OPEN(q);                                                                                       \
    OPEN(pages);                                                                                   \
    OPEN(spans);                                                                                   \
    OPEN(out);                                                                                     \
    OPEN(space);                                                                                   \
    const Cache key_cache = {ROW_IN(keys, NOWHERE), keys.s1, keys.s2};                             \
    const Cache value_cache = {ROW_IN(values, NOWHERE), values.s1, values.s2};                     \
    const Attention call = {q,         pages,       spans,      out,       space,                  \
                            key_cache, value_cache, keys.first, keys.stop, keys.segment_rows,      \
                            splits,    settings}

// The positions that a row sees, cut to the page table. If there are none, it is {-1, 0, 0}.
typedef struct {
    i32 sequence;
    u32 start, stop;
} Span;

// A tile of neighbouring positions. Those that are masked for all rows are NOWHERE.
typedef struct {
    Address keys[MOST_CELLS], values[MOST_CELLS];
    u64 held[MOST_CELLS / 8]; // A byte for each: whether it is somewhere.
} Cells;

// Where a block's rows and cells are. A row past the task's last has `q` NOWHERE and no span.
typedef struct {
    Address key_segments[SEGMENTS], value_segments[SEGMENTS];
    Address q[ROWS], sums[ROWS], totals[ROWS];
    Span spans[ROWS];
    Cells cells[2];
    // For `share_out`: each bundle's length and count of splits, and then this block's share.
    u32 lengths[THREADS];
    i32 counts[THREADS], bundle, split;
    Division division;
} Directory;

typedef struct {
    i32 rows, token_rows; // A block with no rows is idle.
    i32 slab, split, split_count;
    Row sums; // Only the layout.
} Task;

// Neighbouring rows, from `lead` to `next`, and this split's part of the positions that they see.
typedef struct {
    i32 lead, next;
    Span span;
} Run;

DEVICE Row moved(Row layout, Address data) {
    layout.data = as_global(data);
    return layout;
}

DEVICE Span span_of(const Attention *call, i32 token) {
    const Settings settings = call->settings;
    const i32 sequence = ENTRY(i32, call->spans, token, 0);
    const i32 start = ENTRY(i32, call->spans, token, 1), stop = ENTRY(i32, call->spans, token, 2);
    const i32 from = MAX(start, 0), to = MIN(stop, settings.columns * settings.page_size);
    const bool sees = (0 <= sequence) & (sequence < settings.sequences) & (from < to);
    const Span span = {sees ? sequence : -1, sees ? (u32)from : 0, sees ? (u32)to : 0};
    return span;
}

// About how far a bundle's blocks walk, in shortest splits. It only balances the work.
DEVICE u32 bundle_length(const Attention *call, i32 bundle) {
    const i32 first = bundle * call->splits.bundle;
    u64 length = 0;
    i32 sequence = -1;
    for (i32 at = MIN(call->splits.bundle, call->splits.tokens - first) - 1; at >= 0; at--) {
        const Span span = span_of(call, first + at);
        length += span.sequence != sequence ? span.stop - span.start : 0;
        sequence = span.sequence;
    }
    return CEIL_DIV(length, SHORTEST_SPLIT);
}

// Splits each of THREADS bundles in proportion to its length, with a thread for each, and finds
// whose split a `slot` is. The first slots are the spare places, and those left over get a `bundle`
// of -1. Then come the first splits, last bundle first, since a causal prefill's is the longest.
DEVICE void share_out(const Attention *call, LOCAL Directory *directory, i64 slot) {
    const i32 thread = thread_index(), spare = call->splits.spare;
    const i32 own_slot = peel(&slot, spare + THREADS), batch = slot;
    const i32 count =
        MIN(CEIL_DIV(call->splits.tokens, call->splits.bundle) - batch * THREADS, THREADS);
    const u32 length = thread < count ? bundle_length(call, batch * THREADS + thread) : 0;
    directory->lengths[thread] = length;
    if (thread == 0) directory->bundle = -1;
    sync_block();

    Division division = {1, 0};
    if (length > 1) {
        u64 all = 0;
        for (i32 other = 0; other < count; other++) all += directory->lengths[other];
        const u32 share = (u64)length * (spare + 1) / all;
        division.count = MAX(MIN(share, length), 1);
    }
    directory->counts[thread] = division.count;
    sync_block();

    if (thread < count) {
        for (i32 other = 0; other < thread; other++)
            division.first_spare += directory->counts[other] - 1;
        const i32 split = own_slot < spare ? own_slot - division.first_spare + 1 : 0;
        division.first_spare += batch * spare;
        if (own_slot < spare ? 0 < split && split < division.count
                             : thread == spare + count - 1 - own_slot) {
            directory->bundle = batch * THREADS + thread;
            directory->split = split, directory->division = division;
        }
    }
    sync_block();
}

// Finds this block's task, and fills the directory with its rows.
DEVICE Task take_task(const Attention *call, LOCAL Directory *directory, i64 block) {
    const Splits splits = call->splits;
    const i32 thread = thread_index(), group = call->settings.group;
    const i32 slab = peel(&block, splits.slabs);
    const i32 in_group = ROWS * peel(&block, CEIL_DIV(group, ROWS));
    const i32 kv_head = peel(&block, splits.heads / group);
    share_out(call, directory, block);

    Task task = {0, MIN(ROWS, group - in_group), slab, 0, 0, call->keys.layout};
    if (directory->bundle >= 0) {
        const Division division = directory->division;
        const i32 first = directory->bundle * splits.bundle;
        task.rows = MIN(splits.bundle, splits.tokens - first) * task.token_rows;
        task.split = directory->split, task.split_count = division.count;

        const i32 row = MIN(thread, task.rows - 1), token = first + row / task.token_rows;
        const i32 head = kv_head * group + in_group + row % task.token_rows;
        task.sums = split_sums(call->out, call->space, splits, division, task.split, token, head);
        if (thread < ROWS) {
            const Span none = {-1, 0, 0};
            directory->spans[thread] = thread < task.rows ? span_of(call, token) : none;
            directory->q[thread] = thread < task.rows ? row_at(call->q, token, head).data : NOWHERE;
            directory->sums[thread] = task.sums.data;
            directory->totals[thread] =
                split_totals(call->space, splits, division, task.split, token, head) + 8 * slab;
        }
        if (thread < SEGMENTS) {
            directory->key_segments[thread] += kv_head * call->keys.head_pitch;
            directory->value_segments[thread] += kv_head * call->values.head_pitch;
        }
        if (thread == 0 && head == 0 && slab == 0 && task.split == 0)
            DIVISION(call->space, directory->bundle) = division;
    }
    sync_block();
    return task;
}

// The run from row `lead`: the rows whose spans are of one sequence and leave no gap, so that some
// row sees each position. Splits are whole tiles, so all of a launch's blocks must give one `tile`.
DEVICE Run run_from(LOCAL const Directory *directory, Task task, i32 lead, u32 tile) {
    Span all = directory->spans[lead];
    i32 next = lead + task.token_rows;
    for (; next < task.rows; next += task.token_rows) {
        const Span span = directory->spans[next];
        if (span.sequence < 0) continue;
        if (span.sequence != all.sequence || span.start > all.stop || span.stop < all.start) break;
        all.start = MIN(all.start, span.start), all.stop = MAX(all.stop, span.stop);
    }
    const u32 tiles = CEIL_DIV(all.stop - all.start, tile), split = task.split;
    const u32 share = tiles / task.split_count, longer = tiles % task.split_count;
    all.start += tile * (share * split + MIN(split, longer));
    all.stop = MIN(all.stop, all.start + tile * (share + (split < longer)));
    const Run run = {lead, next, all};
    return run;
}

// Finds the cells of `count` positions of a span, from `first`. The block's last threads do it.
DEVICE void locate(const Attention *call, LOCAL Directory *directory, i32 buffer, Span span,
                   u32 first, i32 count) {
    const i32 at = THREADS - 1 - thread_index();
    if (at >= count) return;
    const u32 position = first + at, page_size = call->settings.page_size;
    i64 cell = -1;
    if (position < span.stop) {
        const i64 page = ENTRY(i32, call->pages, span.sequence, position / page_size);
        cell = page * page_size + position % page_size;
    }
    const bool held = call->first <= cell && cell < call->stop;
    const u32 in_window = held ? cell - call->first : 0, rows = call->segment_rows;
    const u32 segment = in_window / rows, row = in_window % rows;
    LOCAL Cells *cells = directory->cells + buffer;
    cells->keys[at] =
        held ? directory->key_segments[segment] + row * call->keys.cell_pitch : NOWHERE;
    cells->values[at] =
        held ? directory->value_segments[segment] + row * call->values.cell_pitch : NOWHERE;
    ((LOCAL u8 *)cells->held)[at] = held;
}

// How many of the first `count` cells, a multiple of 8, are held.
DEVICE i32 count_held(LOCAL const Cells *cells, i32 count) {
    u64 counts = 0;
    UNROLL for (i32 i = 0; i < count / 8; i++) counts += cells->held[i];
    return ((u32)counts + (u32)(counts >> 32)) * 0x01010101u >> 24;
}

// A row's totals, joined with any that an earlier window left, and the factors of both their sums.
typedef struct {
    float top, total, factor, earlier_factor;
} Totals;

DEVICE Totals with_earlier(Settings settings, Address earlier, float top, float total) {
    Totals all = {top, total, 1.0f, 0.0f};
    if (settings.resume) {
        all.top = fmax(top, TOP(earlier));
        all.factor = exp(top - all.top), all.earlier_factor = exp(TOP(earlier) - all.top);
        all.total = all.factor * total + all.earlier_factor * TOTAL(earlier);
    }
    return all;
}

DEVICE void store_totals(Address totals, Totals all) {
    TOP(totals) = all.top, TOTAL(totals) = all.total;
}

DEVICE void store_sum(Row sums, i32 column, float sum, float earlier_factor) {
    if (earlier_factor != 0.0f) sum += earlier_factor * ELEMENT(float, sums, column);
    ELEMENT(float, sums, column) = sum;
}

DEVICE float capped(float score, float softcap) { return softcap * tanh(score / softcap); }
