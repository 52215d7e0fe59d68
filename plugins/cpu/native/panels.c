// Into panels and out of them, and from one type to another.
#include "panels.h"

// Copies `count` units of `size` bytes between strided places.
OD_INLINE void move(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                    int64_t count, int size) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * to_stride, from + i * from_stride, size);
}

void pack_panel(char *panel, const od_view *b, int64_t first, int64_t rows, od_range columns) {
    int type = b->type, unit = is_block_type(type) ? BLOCK : 1;
    int64_t k = columns.stop - columns.start, row_stride = b->stride[2];
    const char *source = row_at(b, first) + columns.start / unit * b->stride[3];
    if (rows < PANEL) memset(panel, 0, panel_bytes(type, k));
    for (int64_t i = 0; i < k / unit; i++) {
        const char *from = source + i * b->stride[3];
        if (is_block_type(type)) {
            char *to = panel + i * panel_block_bytes(type);
            move(to, SCALE_BYTES, from, row_stride, rows, SCALE_BYTES);
            for (int at = SCALE_BYTES; at < SCALE_BYTES + quant_bytes(type); at += GROUP) {
                move(to + at * PANEL, GROUP, from + at, row_stride, rows, GROUP);
            }
        } else if (plain_size(type) == 2) {
            move(panel + i * PANEL * 2, 2, from, row_stride, rows, 2);
        } else {
            move(panel + i * PANEL * 4, 4, from, row_stride, rows, 4);
        }
    }
}

static int64_t pack_chunks(const od_task *task) {
    return min64(ceil_div(task->in[0].shape[2], PANEL), task->threads);
}

static void pack_run(const od_task *task, int64_t chunk, char *scratch) {
    (void)scratch;
    const od_view *b = &task->in[0];
    od_range panels = share_of(ceil_div(b->shape[2], PANEL), task->chunks, chunk);
    for (int64_t p = panels.start; p < panels.stop; p++) {
        pack_panel(task->out[0].data + p * panel_bytes(b->type, b->shape[3]), b, p * PANEL,
                   min64(PANEL, b->shape[2] - p * PANEL), (od_range){0, b->shape[3]});
    }
}
const od_kernel od_pack = {pack_chunks, NULL, pack_run};

OD_EXPORT int64_t od_packed_bytes(int32_t type, int64_t rows, int64_t k) {
    return ceil_div(rows, PANEL) * panel_bytes(type, k);
}

// Dequantizes one block, whose groups of four quant bytes are `group_stride` apart.
static void decode_block(od_row out, int out_type, int64_t at, int type, const char *scale,
                         const char *quants, int group_stride) {
    float d = from_f16(load_u16(scale)), values[BLOCK];
    for (int i = 0; i < quant_bytes(type); i++) {
        uint8_t byte = (uint8_t)quants[i / GROUP * group_stride + i % GROUP];
        if (type == OD_q8_0) {
            values[i] = d * (int8_t)byte;
        } else {
            values[i] = d * (float)((byte & 0xF) - Q4_OFFSET);
            values[i + BLOCK / 2] = d * (float)((byte >> 4) - Q4_OFFSET);
        }
    }
    for (int i = 0; i < BLOCK; i += LANES) row_store_as(out, out_type, at + i, vf_load(values + i));
}

void convert_row(od_row out, int out_type, od_row x, int type) {
    if (is_block_type(type)) {
        for (int64_t i = 0; i < x.length / BLOCK; i++) {
            const char *block = x.data + i * x.stride;
            decode_block(out, out_type, i * BLOCK, type, block, block + SCALE_BYTES, GROUP);
        }
    } else if (type == OD_i32 && out_type == OD_i32) {
        move(out.data, out.stride, x.data, x.stride, x.length, 4);
    } else {
        for (int64_t i = 0; i < x.length; i += LANES) {
            row_store_as(out, out_type, i, row_load_as(x, type, i, 0));
        }
    }
}

void read_row(od_row out, int out_type, const od_view *table, int64_t row, int64_t head) {
    int type = table->type;
    int64_t k = table->shape[3], lane = row % PANEL;
    if (!table->packed) {
        char *data = table->data + row * table->stride[1] + head * table->stride[2];
        convert_row(out, out_type, (od_row){data, table->stride[3], k}, type);
        return;
    }
    char *panel = table->data + row / PANEL * panel_bytes(type, k);
    if (!is_block_type(type)) {
        int size = plain_size(type);
        convert_row(out, out_type, (od_row){panel + lane * size, PANEL * size, k}, type);
        return;
    }
    for (int64_t i = 0; i < k / BLOCK; i++) {
        const char *scales = panel + i * panel_block_bytes(type);
        decode_block(out, out_type, i * BLOCK, type, scales + lane * SCALE_BYTES,
                     scales + PANEL * SCALE_BYTES + lane * GROUP, PANEL * GROUP);
    }
}
