// `quantize`, and the product of what it writes with a panel: one loop for simple types and one for
// superblock types.
#include "cache_blocks.h"

#ifdef OD_AVX2
#include "int8_avx2.h"
#else
#include "int8_portable.h"
#endif

static void quantize_row(const od_task *task, int64_t row) {
    const float smallest =
        Q8_LARGEST * 0x1p-126f; // Below it the scale is subnormal, and may flush.
    od_row x = row_of(&task->in[0], row);
    int8_block *a = (int8_block *)task->prepared + row * (x.length / BLOCK);
    for (int64_t at = 0; at < x.length; at += BLOCK, a++) {
        vf values[BLOCK / LANES];
        float largest = load_block(values, x, at); // If it is NaN, the products must be too.
        for (int i = 0; i < BLOCK / LANES; i++) {
            values[i] =
                largest >= smallest ? vf_mul(values[i], vf_splat(Q8_LARGEST / largest)) : vf_zero();
        }
        vf_store_i8(a->quants, values);
        a->scale = largest / Q8_LARGEST;
        sum_pairs(a);
        for (int i = 0; i < 2; i++) {
            a->usual_start[i] =
                (int16_t)(-USUAL_ZERO * (a->half_pairs[0][i] + a->half_pairs[1][i]));
        }
        int first_half = a->half_pairs[0][0] + a->half_pairs[0][1];
        a->first_half_sum = a->scale * (float)first_half;
        a->sum = a->scale * (float)(first_half + a->half_pairs[1][0] + a->half_pairs[1][1]);
    }
}
OD_ROW_KERNEL(quantize, in[0]);

// A vector for each half of the panel's rows, for each row of activations.
typedef vf tile[INT8_ROWS][2];

OD_INLINE void prefetch_after(const char *p, int bytes) {
    OD_UNROLL
    for (int at = 0; at < bytes; at += CACHE_LINE) prefetch(p, PREFETCH_BYTES + at);
}

// d or m, for half `h` of the rows.
OD_INLINE vf load_factors(const char *p, bool is_exponent, int h) {
    return is_exponent ? vf_load_exponents(p + h * LANES) : vf_load_f16(p + h * LANES * 2);
}

// The sum of the activations in a block, or in the half of it that meets span 0 or 1.
OD_INLINE vf span_sum(const int8_block *a, const od_format *f, int span) {
    if (f->span == BLOCK) return vf_splat(a->sum);
    vf first = vf_splat(a->first_half_sum);
    return span == 0 ? first : vf_sub(vf_splat(a->sum), first);
}

OD_INLINE void add_simple_block(tile sums, const od_format *f, const char *fields, block_source s,
                                const int8_block *const a[], int rows) {
    tile dots;
    if (!s.is_wide) prefetch_after(fields, layout_of(f).end);
    block_dots(dots, f, s, a, rows);
    OD_UNROLL
    for (int h = 0; h < 2; h++) {
        vf d = load_factors(fields, f->d_is_exponent, h);
        vf m = f->has_m ? load_factors(fields + layout_of(f).m, false, h) : vf_zero();
        OD_UNROLL
        for (int r = 0; r < rows; r++) {
            sums[r][h] = vf_fma(dots[r][h], vf_mul(d, vf_splat(a[r]->scale)), sums[r][h]);
            if (f->has_m) sums[r][h] = vf_fma(m, span_sum(a[r], f, 0), sums[r][h]);
        }
    }
}

OD_INLINE void clear(tile x, int rows) {
    OD_UNROLL
    for (int r = 0; r < rows; r++) x[r][0] = x[r][1] = vf_zero();
}

// sums += part * the f16 factors at `p`.
OD_INLINE void add_scaled(tile sums, tile part, const char *p, int rows) {
    OD_UNROLL
    for (int i = 0; i < 2 * rows; i++) {
        int r = i / 2, h = i % 2;
        sums[r][h] = vf_fma(part[r][h], load_factors(p, false, h), sums[r][h]);
    }
}

OD_INLINE void add_mins(tile sums, const od_format *f, const char *fields,
                        const int8_block *const a[], int rows) {
    tile part;
    clear(part, rows);
    for (int block = 0; block < SUPERBLOCK / BLOCK; block++) {
        OD_UNROLL
        for (int i = 0; i < 2 * BLOCK / f->span; i++) {
            int span = i / 2, h = i % 2;
            const char *p =
                fields + layout_of(f).mins + block * BLOCK / f->span * PANEL + i * LANES;
            vf min = f->nibble_scales ? vf_load_nibbles(p, true) : vf_load_i8(p);
            OD_UNROLL
            for (int r = 0; r < rows; r++) {
                part[r][h] = vf_fma(min, span_sum(a[r] + block, f, span), part[r][h]);
            }
        }
    }
    add_scaled(sums, part, fields + layout_of(f).m, rows);
}

// The spans' scales are applied in integers, and d and m only once.
OD_INLINE void add_superblock(tile sums, const od_format *f, const char *fields, block_source s,
                              const int8_block *const a[], int rows) {
    enum { BLOCKS = SUPERBLOCK / BLOCK };
    const int share = layout_of(f).end / BLOCKS;
    tile part;
    clear(part, rows);
    OD_KEEP_LOOP
    for (int block = 0; block < BLOCKS; block++) {
        tile dots;
        const int8_block *here[INT8_ROWS];
        OD_UNROLL
        for (int r = 0; r < rows; r++) here[r] = a[r] + block;
        if (!s.is_wide) prefetch_after(fields + block * share, share);
        block_dots(dots, f, s, here, rows);
        OD_UNROLL
        for (int i = 0; i < 2 * rows; i++) {
            int r = i / 2, h = i % 2;
            part[r][h] = vf_fma(dots[r][h], vf_splat(here[r]->scale), part[r][h]);
        }
        s.codes += code_bytes(f);
        s.scales += BLOCK / f->span * PANEL;
        if (s.is_wide) s.wide++;
    }
    add_scaled(sums, part, fields, rows);
    if (f->has_m) add_mins(sums, f, fields, a, rows);
}

OD_INLINE void multiply_fixed(const int8_product *p, const od_format *f, int rows, bool is_wide) {
    const panel_layout at = layout_of(f);
    const char *fields = p->panel;
    tile sums;
    OD_UNROLL
    for (int i = 0; i < 2 * rows; i++) {
        sums[i / 2][i % 2] = p->accumulate ? vf_load(p->c[i / 2] + i % 2 * LANES) : vf_zero();
    }
    for (int64_t block = 0; block < p->k / BLOCK; block += f->size / BLOCK, fields += at.end) {
        block_source s = {fields + at.codes, fields + at.scales, is_wide,
                          is_wide ? p->wide + block : NULL};
        const int8_block *a[INT8_ROWS];
        OD_UNROLL
        for (int r = 0; r < rows; r++) a[r] = p->a[r] + block;
        if (f->size == BLOCK) {
            add_simple_block(sums, f, fields, s, a, rows);
        } else {
            add_superblock(sums, f, fields, s, a, rows);
        }
    }
    OD_UNROLL
    for (int i = 0; i < 2 * rows; i++) vf_store(p->c[i / 2] + i % 2 * LANES, sums[i / 2][i % 2]);
}

// A constant number of rows lets the sums live in registers.
OD_INLINE void multiply_as(const int8_product *p, const od_format *f, int64_t rows) {
    if (rows == 1) {
        multiply_fixed(p, f, 1, false);
    } else if (rows == 2) {
        multiply_fixed(p, f, 2, false);
    } else if (rows == 3) {
        multiply_fixed(p, f, 3, false);
    } else if (least_rows_to_widen(f) != NEVER && p->wide) {
        multiply_fixed(p, f, INT8_ROWS, true);
    } else {
        multiply_fixed(p, f, INT8_ROWS, false);
    }
}

OD_INLINE void widen_as(wide_block *wide, const od_format *f, const char *fields, int64_t k) {
    const panel_layout at = layout_of(f);
    for (int64_t done = 0; done < k; done += f->size, fields += at.end) {
        prefetch_after(fields, at.codes);
        for (int codes = at.codes; codes < at.end; codes += code_bytes(f)) {
            prefetch_after(fields + codes, code_bytes(f));
            widen_block(wide++, f, fields + codes);
        }
    }
}

bool worth_widening(int type, int64_t rows) { return rows >= least_rows_to_widen(&FORMATS[type]); }

#ifdef OD_COMPILE_EACH_FORMAT

#define OD_DEFINE(name)                                                                            \
    static void multiply_##name(const int8_product *p, int64_t rows) {                             \
        multiply_as(p, &FORMATS[OD_##name], rows);                                                 \
    }                                                                                              \
    static void widen_##name(wide_block *wide, const char *panel, int64_t k) {                     \
        widen_as(wide, &FORMATS[OD_##name], panel, k);                                             \
    }
OD_BLOCK_TYPES(OD_DEFINE)

#define OD_ENTRY(name) [OD_##name] = {multiply_##name, widen_##name},
static const struct {
    void (*multiply)(const int8_product *p, int64_t rows);
    void (*widen)(wide_block *wide, const char *panel, int64_t k);
} COMPILED[OD_TYPE_COUNT] = {OD_BLOCK_TYPES(OD_ENTRY)};

void multiply_int8(const int8_product *p, int type, int64_t rows) {
    COMPILED[type].multiply(p, rows);
}

void widen_panel(wide_block *wide, int type, const char *panel, int64_t k) {
    COMPILED[type].widen(wide, panel, k);
}

#else

void multiply_int8(const int8_product *p, int type, int64_t rows) {
    multiply_as(p, &FORMATS[type], rows);
}

void widen_panel(wide_block *wide, int type, const char *panel, int64_t k) {
    widen_as(wide, &FORMATS[type], panel, k);
}

#endif
