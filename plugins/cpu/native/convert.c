// Converts rows from one type to another.
#include "convert.h"

#include "cache_blocks.h"
#include "panels.h"

static float span_scale(const od_format *f, int8_t scale) {
    return f->float_scales ? from_f16(float_scale_bits((uint8_t)scale)) : scale;
}

// Rounds each step as the gguf package does, so the values are the same bits.
static void decode_block(od_row out, int out_type, int64_t at, od_block *b, const od_format *f) {
    float d = f->d == D_F16   ? from_f16((uint16_t)b->d)
              : f->d == D_F32 ? float_of(b->d)
                              : from_exponent((uint8_t)b->d);
    for (int i = 0; f->levels && i < f->size; i++) b->codes[i] = (uint8_t)f->levels[b->codes[i]];
    for (int span = 0, i = 0; i < f->size; span++) {
        float scale = span_count(f) ? d * span_scale(f, b->scales[span]) : d;
        float min = f->has_m ? from_f16(b->m) * (span_count(f) ? b->mins[span] : 1) : 0;
        for (; i < (span + 1) * f->span; i += LANES) {
            vf level = vf_sub(vf_load_i8(b->codes + i), vf_splat((float)f->zero));
            vf value = vf_mul(vf_splat(scale), level);
            row_store_as(out, out_type, at + i, f->has_m ? vf_add(value, vf_splat(min)) : value);
        }
    }
}

void convert_row(od_row out, int out_type, od_row x, int type) {
    if (has_codebook(type)) {
        for (int64_t at = 0; at < x.length; at += SUPERBLOCK) {
            float values[SUPERBLOCK];
            decode_indexed_block(values, type, x.data + at / SUPERBLOCK * x.stride);
            for (int i = 0; i < SUPERBLOCK; i += LANES) {
                row_store_as(out, out_type, at + i, vf_load(values + i));
            }
        }
    } else if (is_block_type(type)) {
        const od_format *f = &FORMATS[type];
        for (int64_t i = 0; i < x.length / f->size; i++) {
            od_block block;
            unpack_blocks(&block, type, x.data + i * x.stride, 0, 1);
            decode_block(out, out_type, i * f->size, &block, f);
        }
    } else if (is_block_type(out_type)) {
        for (int64_t i = 0; i < x.length / BLOCK; i++) {
            encode_cache_block(out.data + i * out.stride, out_type, x, i * BLOCK);
        }
    } else if (type == OD_i32 && out_type == OD_i32) {
        copy_strided(out.data, out.stride, x.data, x.stride, x.length, 4);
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
    const int read_as = has_codebook(type) ? OD_expanded : type;
    const od_format *f = &FORMATS[read_as];
    for (int64_t at = 0; at < k; at += f->size, panel += panel_bytes(type, f->size)) {
        expanded_superblock expanded;
        od_block block;
        if (read_as != type) expand_panel(&expanded, type, panel, SUPERBLOCK);
        read_panel_block(&block, read_as, read_as != type ? (const char *)&expanded : panel, lane);
        decode_block(out, out_type, at, &block, f);
    }
}
