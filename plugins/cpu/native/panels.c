// Packs weights into panels, and reads them back.
#include "panels.h"

int64_t od_packed_bytes(int32_t type, int64_t rows, int64_t k) {
    return ceil_div(rows, PANEL) * panel_bytes(type, k);
}

od_view matrix_at(const od_view *v, int64_t index) {
    od_view matrix = *v;
    matrix.shape[0] = matrix.shape[1] = 1;
    matrix.data += v->packed
                       ? index * od_packed_bytes(v->type, v->shape[2], v->shape[3])
                       : index / v->shape[1] * v->stride[0] + index % v->shape[1] * v->stride[1];
    return matrix;
}

// Stores `bits` bits of each of 32 codes, from bit `lowest` up.
OD_INLINE void write_plane(char *plane, int bits, const uint8_t *codes, int lowest) {
    uint32_t word = 0;
    OD_UNROLL
    for (int group = 0; group < GROUPS; group++) {
        uint32_t four = (uint32_t)load_i32((const char *)codes + group * GROUP);
        word |= (four >> lowest & field_mask(bits)) << group_shift(bits, group);
        if (group_shift(bits, group + 1) == 0) {
            store_i32(plane + group_offset(bits, group), (int32_t)word);
            word = 0;
        }
    }
}

OD_INLINE void write_scales(char *to, const od_block *blocks, int64_t rows, const od_format *f) {
    const int count = scale_count(f);
    wide_scales wide = {0};
    for (int64_t lane = 0; lane < rows; lane++) {
        for (int i = 0; i < span_count(f); i++) {
            wide.bytes[i * PANEL + lane] = (uint8_t)(blocks[lane].scales[i] + scale_zero(f));
            if (f->has_m) wide.bytes[count / 2 + i * PANEL + lane] = (uint8_t)blocks[lane].mins[i];
        }
    }
    squeeze(to, wide.bytes, count, 0, f->scale_bits == 8 ? 8 : 4);
    if (f->scale_bits == 6) squeeze(to + count / 2, wide.bytes, count, 4, 2);
}

// Writes a block to row `lane` of a panel, all but its scales and mins.
OD_INLINE void write_panel_block(char *data, int64_t lane, const od_block *b, const od_format *f) {
    panel_layout at = layout_of(f);
    memcpy(data + lane * d_bytes(f), &b->d, (size_t)d_bytes(f));
    if (f->has_m) store_u16(data + at.m + 2 * lane, b->m);
    char *low = data + at.codes + lane * GROUP;
    for (int i = 0; i < f->size; i += BLOCK, low += code_bytes(f)) {
        write_plane(low, f->low_bits, b->codes + i, 0);
        if (f->high_bits) {
            write_plane(low + f->low_bits * WORD_BYTES, f->high_bits, b->codes + i, f->low_bits);
        }
    }
}

OD_INLINE void read_block_as(od_block *b, const od_format *f, const char *data, int64_t lane) {
    panel_layout at = layout_of(f);
    b->d = 0;
    memcpy(&b->d, data + lane * d_bytes(f), (size_t)d_bytes(f));
    if (f->has_m) b->m = load_u16(data + at.m + 2 * lane);
    wide_scales wide;
    const char *scales = span_count(f) ? widen_scales(&wide, f, data + at.scales) : NULL;
    for (int i = 0; i < span_count(f); i++) {
        b->scales[i] = (int8_t)scales[i * PANEL + lane];
        if (f->has_m) b->mins[i] = (int8_t)scales[(span_count(f) + i) * PANEL + lane];
    }
    const char *codes = data + at.codes + lane * GROUP;
    for (int i = 0; i < f->size; i += BLOCK, codes += code_bytes(f)) {
        for (int group = 0; group < GROUPS; group++) {
            store_i32((char *)b->codes + i + group * GROUP, (int32_t)read_group(codes, f, group));
        }
    }
}

#define OD_READ(name)                                                                              \
    case OD_##name: read_block_as(b, &FORMATS[OD_##name], data, lane); break;

void read_panel_block(od_block *b, int type, const char *data, int64_t lane) {
    switch (type) { OD_BLOCK_TYPES(OD_READ) OD_READ(expanded) }
}

OD_INLINE void pack_blocks(char *panel, const od_view *b, od_range rows, od_range columns,
                           int type) {
    const od_format *f = &FORMATS[type];
    const char *first = b->data + rows.start * b->stride[2];
    int64_t count = rows.stop - rows.start;
    for (int64_t i = columns.start / f->size; i < columns.stop / f->size; i++) {
        od_block blocks[PANEL];
        unpack_blocks(blocks, type, first + i * b->stride[3], b->stride[2], count);
        for (int64_t lane = 0; lane < count; lane++)
            write_panel_block(panel, lane, blocks + lane, f);
        if (span_count(f)) write_scales(panel + layout_of(f).scales, blocks, count, f);
        panel += layout_of(f).end;
    }
}

static void pack_indexed(char *panel, const od_view *b, od_range rows, od_range columns) {
    const char *first = b->data + rows.start * b->stride[2];
    for (int64_t i = columns.start / SUPERBLOCK; i < columns.stop / SUPERBLOCK; i++) {
        pack_indexed_panel(panel, b->type, first + i * b->stride[3], b->stride[2],
                           rows.stop - rows.start);
        panel += indexed_panel_bytes(b->type);
    }
}

OD_INLINE void pack_plain(char *panel, const od_view *b, od_range rows, od_range columns,
                          int size) {
    const char *first = b->data + rows.start * b->stride[2];
    for (int64_t i = columns.start; i < columns.stop; i++, panel += PANEL * size) {
        copy_strided(panel, size, first + i * b->stride[3], b->stride[2], rows.stop - rows.start,
                     size);
    }
}

#define OD_PACK(name)                                                                              \
    case OD_##name: pack_blocks(panel, b, rows, columns, OD_##name); break;

void pack_panel(char *panel, const od_view *b, int64_t first, od_range columns) {
    od_range rows = {first, min64(first + PANEL, b->shape[2])};
    if (rows.stop - first < PANEL) {
        memset(panel, 0, panel_bytes(b->type, columns.stop - columns.start));
    }
    switch (b->type) {
        OD_BLOCK_TYPES(OD_PACK)
    case OD_f32: pack_plain(panel, b, rows, columns, 4); break;
    case OD_f16:
    case OD_bf16: pack_plain(panel, b, rows, columns, 2); break;
    default: pack_indexed(panel, b, rows, columns);
    }
}

// in[0] is [1, matrices, rows, k].
static int64_t panel_count(const od_view *v) { return v->shape[1] * ceil_div(v->shape[2], PANEL); }

static int64_t pack_chunks(const od_task *task) {
    return min64(panel_count(&task->in[0]), 2 * task->threads);
}

static void pack_run(const od_task *task, int64_t chunk, char *scratch) {
    (void)scratch;
    const od_view *b = &task->in[0];
    int64_t k = b->shape[3], each = ceil_div(b->shape[2], PANEL);
    od_range panels = tapered_share(panel_count(b), task->chunks, chunk);
    for (int64_t p = panels.start; p < panels.stop; p++) {
        od_view matrix = matrix_at(b, p / each);
        pack_panel(task->out[0].data + p * panel_bytes(b->type, k), &matrix, p % each * PANEL,
                   (od_range){0, k});
    }
}
const od_kernel od_pack = {.chunks = pack_chunks, .run = pack_run};
