// int8 activations by a panel: one loop for simple types and one for superblock types.
#include "int8_matmul.h"

#if defined(OD_AVX512)
#include "int8_avx512.h"
#elif defined(OD_AVX2)
#include "int8_avx2.h"
#elif defined(OD_NEON)
#include "int8_neon.h"
#else
#include "int8_portable.h"
#endif

// Vector loops are fast only where the fields of a format are constants.
#if (defined(OD_AVX2) || defined(OD_NEON)) && !defined(OD_FOR_TESTS)
#define OD_COMPILE_EACH_FORMAT
#endif

// The fewest rows for which unpacking a panel once pays, or NEVER. With fewer, it is better to
// unpack again while the next weights are being fetched.
OD_INLINE int64_t least_rows_to_widen(const od_format *f) {
#if defined(OD_AVX2) || defined(OD_NEON)
    enum { TWO_PLANES = 16, ONE_PLANE = 48 };
    return f->low_bits == 8 ? NEVER : f->high_bits ? TWO_PLANES : ONE_PLANE;
#else
    return (void)f, 2 * INT8_ROWS;
#endif
}

// What is constant in one copy of the loops, so that the sums can live in registers.
typedef struct {
    const od_format *f;
    int rows, streams;
    bool is_wide;
} variant;

// A vector for each row of activations, for each stream.
typedef vp tile[INT8_ROWS];

// Where the loops are: at a block or superblock of the first stream.
typedef struct {
    const char *fields;
    const wide_block *wide;
    const int8_block *a[INT8_ROWS];
    int64_t apart;
    lookahead ahead;
} cursor;

OD_INLINE void fetch_for(cursor *at, variant v, int bytes) {
    // So many rows pass over widened weights that the lookahead moves by less than a line.
    look_ahead(&at->ahead, v.is_wide ? CACHE_LINE : bytes, v.streams, level_for(v.rows));
    if (v.is_wide) pass_over(&at->ahead, bytes - CACHE_LINE);
}

// The dots of block `inner` from the cursor on, for the stream whose `fields` these are. `scales`
// are the block's own.
OD_INLINE void dots_at(vp dots[], variant v, const cursor *at, const char *fields,
                       const char *scales, int inner) {
    block_source s = {fields + layout_of(v.f).codes + inner * code_bytes(v.f), scales, v.is_wide,
                      v.is_wide ? at->wide + inner : NULL};
    const int8_block *a[INT8_ROWS];
    OD_UNROLL
    for (int r = 0; r < v.rows; r++) a[r] = at->a[r] + inner;
    block_dots(dots, v.f, s, a, v.rows);
}

// The sum of the activations in a block, or in the half of it that meets span 0 or 1.
OD_INLINE vp span_sum(const int8_block *a, const od_format *f, int span) {
    return vp_splat(f->span == BLOCK ? a->sum
                    : span == 0      ? a->first_half_sum
                                     : a->sum - a->first_half_sum);
}

OD_INLINE vp load_d(const od_format *f, const char *fields) {
    return f->d == D_F16   ? vp_load_f16(fields)
           : f->d == D_F32 ? vp_load(fields)
                           : vp_load_exponents(fields);
}

OD_INLINE void add_simple_block(vp sums[], variant v, cursor *at) {
    fetch_for(at, v, layout_of(v.f).end);
    OD_UNROLL
    for (int stream = 0; stream < v.streams; stream++, sums += v.rows) {
        const char *fields = at->fields + stream * at->apart;
        tile dots;
        dots_at(dots, v, at, fields, NULL, 0);
        vp d = load_d(v.f, fields);
        vp m = v.f->has_m ? vp_load_f16(fields + layout_of(v.f).m) : vp_zero();
        OD_UNROLL
        for (int r = 0; r < v.rows; r++) {
            const int8_block *a = at->a[r];
            sums[r] = vp_fma(dots[r], vp_mul(d, vp_splat(a->scale)), sums[r]);
            if (v.f->has_m) sums[r] = vp_fma(m, span_sum(a, v.f, 0), sums[r]);
        }
    }
}

OD_INLINE void clear(vp x[], int count) {
    OD_UNROLL
    for (int i = 0; i < count; i++) x[i] = vp_zero();
}

OD_INLINE void add_scaled(vp sums[], const vp part[], vp factors, int rows) {
    OD_UNROLL
    for (int r = 0; r < rows; r++) sums[r] = vp_fma(part[r], factors, sums[r]);
}

OD_INLINE vp load_float_scales(const char *scales) {
    uint16_t bits[PANEL];
    OD_KEEP_LOOP
    for (int i = 0; i < PANEL; i++) bits[i] = float_scale_bits((uint8_t)scales[i]);
    return vp_load_f16((const char *)bits);
}

// The dots of a block, with the `scales` of its spans. Integer ones are applied before rounding.
OD_INLINE void scaled_dots(vp dots[], variant v, const cursor *at, const char *fields,
                           const char *scales, int inner) {
    // The integer scales with which a block gives the dots of just its first or its second half.
    static const char ONE_HALF[3][PANEL] = {[1] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}};
    if (!v.f->float_scales) {
        dots_at(dots, v, at, fields, scales, inner);
        return;
    }
    clear(dots, v.rows);
    OD_UNROLL
    for (int half = 0; half < 2; half++) {
        tile part;
        dots_at(part, v, at, fields, (const char *)ONE_HALF + (1 - half) * PANEL, inner);
        add_scaled(dots, part, load_float_scales(scales + half * PANEL), v.rows);
    }
}

OD_INLINE void add_mins(vp sums[], variant v, const cursor *at, const char *fields,
                        const char *mins) {
    const int spans = BLOCK / v.f->span;
    tile part;
    clear(part, v.rows);
    for (int inner = 0; inner < SUPERBLOCK / BLOCK; inner++) {
        OD_UNROLL
        for (int span = 0; span < spans; span++) {
            vp min = vp_load_i8(mins + (inner * spans + span) * PANEL);
            OD_UNROLL
            for (int r = 0; r < v.rows; r++) {
                part[r] = vp_fma(min, span_sum(at->a[r] + inner, v.f, span), part[r]);
            }
        }
    }
    add_scaled(sums, part, vp_load_f16(fields + layout_of(v.f).m), v.rows);
}

// The spans' scales are applied in integers, and d and m only once.
OD_INLINE void add_superblock(vp sums[], variant v, cursor *at) {
    const int blocks = v.f->size / BLOCK;
    wide_scales wide[MAX_STREAMS];
    const char *scales[MAX_STREAMS];
    OD_UNROLL
    for (int stream = 0; stream < v.streams; stream++) {
        const char *stored = at->fields + stream * at->apart + layout_of(v.f).scales;
        scales[stream] = widen_scales(&wide[stream], v.f, stored);
    }
    tile parts;
    clear(parts, v.streams * v.rows);
    OD_KEEP_LOOP
    for (int inner = 0; inner < blocks; inner++) {
        fetch_for(at, v, layout_of(v.f).end / blocks);
        OD_UNROLL
        for (int stream = 0; stream < v.streams; stream++) {
            vp *part = parts + stream * v.rows;
            tile dots;
            const char *own = scales[stream] + inner * (BLOCK / v.f->span) * PANEL;
            scaled_dots(dots, v, at, at->fields + stream * at->apart, own, inner);
            OD_UNROLL
            for (int r = 0; r < v.rows; r++) {
                part[r] = vp_fma(dots[r], vp_splat(at->a[r][inner].scale), part[r]);
            }
        }
    }
    OD_UNROLL
    for (int stream = 0; stream < v.streams; stream++, sums += v.rows) {
        const char *fields = at->fields + stream * at->apart;
        add_scaled(sums, parts + stream * v.rows, load_d(v.f, fields), v.rows);
        if (v.f->has_m) add_mins(sums, v, at, fields, scales[stream] + span_count(v.f) * PANEL);
    }
}

OD_INLINE void multiply_fixed(const int8_matmul *p, variant v) {
    const int blocks = v.f->size / BLOCK;
    cursor at = {p->panel, p->wide, .apart = p->apart, .ahead = p->ahead};
    OD_UNROLL
    for (int r = 0; r < v.rows; r++) at.a[r] = (const int8_block *)p->a[r];
    tile sums;
    OD_UNROLL
    for (int i = 0; i < v.streams * v.rows; i++) {
        sums[i] = p->accumulate ? vp_load(p->c[i]) : vp_zero();
    }
    for (int64_t left = p->k; left > 0; left -= v.f->size) {
        if (v.f->size == BLOCK) {
            add_simple_block(sums, v, &at);
        } else {
            add_superblock(sums, v, &at);
        }
        at.fields += layout_of(v.f).end;
        if (v.is_wide) at.wide += blocks;
        OD_UNROLL
        for (int r = 0; r < v.rows; r++) at.a[r] += blocks;
    }
    OD_UNROLL
    for (int i = 0; i < v.streams * v.rows; i++) vp_store(p->c[i], sums[i]);
}

OD_INLINE void multiply_as(const int8_matmul *p, const od_format *f, int64_t rows) {
    if (rows == 1 && p->apart) {
        multiply_fixed(p, (variant){f, 1, 2, false});
    } else if (rows == 1) {
        multiply_fixed(p, (variant){f, 1, 1, false});
    } else if (rows == 2 && p->apart) {
        multiply_fixed(p, (variant){f, 2, 2, false});
    } else if (rows == 2) {
        multiply_fixed(p, (variant){f, 2, 1, false});
    } else if (rows == 3) {
        multiply_fixed(p, (variant){f, 3, 1, false});
    } else if (rows < INT8_ROWS && (int)FEW_INT8_ROWS < INT8_ROWS) {
        multiply_fixed(p, (variant){f, FEW_INT8_ROWS, 1, false});
    } else if (least_rows_to_widen(f) != NEVER && p->wide) {
        multiply_fixed(p, (variant){f, INT8_ROWS, 1, true});
    } else {
        multiply_fixed(p, (variant){f, INT8_ROWS, 1, false});
    }
}

OD_INLINE void widen_as(wide_block *wide, const od_format *f, const char *fields, int64_t k) {
    const panel_layout at = layout_of(f);
    for (int64_t done = 0; done < k; done += f->size, fields += at.end) {
        for (int codes = at.codes; codes < at.end; codes += code_bytes(f)) {
            widen_block(wide++, f, fields + codes);
        }
    }
}

bool worth_widening(int type, int64_t rows) { return rows >= least_rows_to_widen(&FORMATS[type]); }

#ifdef OD_COMPILE_EACH_FORMAT

#define OD_DEFINE(name)                                                                            \
    static void multiply_##name(const int8_matmul *p, int64_t rows) {                              \
        multiply_as(p, &FORMATS[OD_##name], rows);                                                 \
    }                                                                                              \
    static void widen_##name(wide_block *wide, const char *panel, int64_t k) {                     \
        widen_as(wide, &FORMATS[OD_##name], panel, k);                                             \
    }
OD_BLOCK_TYPES(OD_DEFINE)
OD_DEFINE(expanded)

#define OD_ENTRY(name) [OD_##name] = {multiply_##name, widen_##name},
static const struct {
    void (*multiply)(const int8_matmul *p, int64_t rows);
    void (*widen)(wide_block *wide, const char *panel, int64_t k);
} COMPILED[OD_FORMAT_COUNT] = {OD_BLOCK_TYPES(OD_ENTRY) OD_ENTRY(expanded)};

void multiply_int8(const int8_matmul *p, int type, int64_t rows) {
    COMPILED[type].multiply(p, rows);
}

void widen_panel(wide_block *wide, int type, const char *panel, int64_t k) {
    COMPILED[type].widen(wide, panel, k);
}

#else

void multiply_int8(const int8_matmul *p, int type, int64_t rows) {
    multiply_as(p, &FORMATS[type], rows);
}

void widen_panel(wide_block *wide, int type, const char *panel, int64_t k) {
    widen_as(wide, &FORMATS[type], panel, k);
}

#endif
