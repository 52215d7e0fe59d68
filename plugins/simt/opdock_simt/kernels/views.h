// How operands reach a kernel, and loads and stores of f32. `planning/arguments.py` packs them.

#define WARPS (THREADS / WARP)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define NEGATIVE_INFINITY bits_float(0xff800000u)
// Stands in for the maximum of a wholly masked row, where -inf - -inf would be NaN.
#define LOWEST bits_float(0xff7fffffu)

// Before a loop whose unrolling would cost more registers than it saves time.
#define ROLLED _Pragma("unroll 1")

// Every kernel's first parameter, since one grid may take several launches.
#define GRID i64 first_block
#define BLOCK (first_block + block_index())
#define THREAD (BLOCK * THREADS + thread_index())

typedef GLOBAL u8 *Address;
#define AT(type, address) (*(GLOBAL type *)(address))

// Operands have four axes, with ones in front if need be. A row runs along the last.
typedef struct {
    i64 n0, n1, n2, n3;
} Shape;

// An operand's offset and strides, in bytes. With a block type, `s3` is from one block to the next.
typedef struct {
    i64 offset, s0, s1, s2, s3;
    i32 type;
    i32 wide; // Whether every row is dense and starts at a multiple of 16 bytes.
} Layout;

typedef struct {
    Address data;
    i64 s0, s1, s2, s3;
    i32 type, wide;
} View;

typedef struct {
    Address data;
    i64 step;
    i32 type, wide;
} Row;

// VIEW(x) declares parameters, from which OPEN(x) makes the View `x`.
#define VIEW(name) Address name##_buffer, Layout name##_layout
#define OPEN(name) const View name = open_view(name##_buffer, name##_layout)

DEVICE View open_view(Address buffer, Layout at) {
    const View view = {buffer + at.offset, at.s0, at.s1, at.s2, at.s3, at.type, at.wide};
    return view;
}

// One of three numbers, or of three VIEW parameters. An indexed array would leave the registers.
#define ONE_OF(index, a, b, c) ((index) == 0 ? (a) : (index) == 1 ? (b) : (c))
#define VIEW_OF(index, a, b, c)                                                                    \
    open_view(ONE_OF(index, a##_buffer, b##_buffer, c##_buffer),                                   \
              choose_layout(index, a##_layout, b##_layout, c##_layout))

DEVICE Layout choose_layout(i32 index, Layout layout, Layout second, Layout third) {
    if (index == 1) layout = second;
    if (index == 2) layout = third;
    return layout;
}

// Takes the fastest axis, of this extent, off a flat index.
DEVICE i64 peel(i64 *index, i64 extent) {
    if (extent == 1) return 0; // Many extents are 1, and a GPU divides slowly.
    const i64 rest = *index / extent, place = *index - rest * extent;
    *index = rest;
    return place;
}

typedef struct {
    i64 i0, i1, i2;
} Place;

DEVICE Place place_of(Shape shape, i64 row) {
    Place place;
    place.i2 = peel(&row, shape.n2);
    place.i1 = peel(&row, shape.n1);
    place.i0 = row;
    return place;
}

DEVICE Row make_row(Address data, i64 step, i32 type, i32 wide) {
    const Row row = {data, step, type, wide};
    return row;
}

// A row of an operand with up to three axes.
DEVICE Row row_at(View view, i64 i1, i64 i2) {
    return make_row(view.data + i1 * view.s1 + i2 * view.s2, view.s3, view.type, view.wide);
}

DEVICE Row row_of(View view, Place place) {
    Row row = row_at(view, place.i1, place.i2);
    row.data += place.i0 * view.s0;
    return row;
}

#define ELEMENT(type, row, at) AT(type, (row).data + (at) * (row).step)
// An element of an operand with up to two axes.
#define ENTRY(type, view, i2, i3) AT(type, (view).data + (i2) * (view).s2 + (i3) * (view).s3)

// The four 32-bit elements from `first`, a multiple of 4. Those from `width` on are zeros.
DEVICE void load_words(Row row, i64 first, i64 width, u32 words[4]) {
    if (row.wide && first + 4 <= width) {
        const uint4 all = AT(uint4, row.data + 4 * first);
        words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
    } else {
        UNROLL for (i32 i = 0; i < 4; i++) {
            words[i] = first + i < width ? ELEMENT(u32, row, first + i) : 0;
        }
    }
}

DEVICE void store_words(Row row, i64 first, i64 width, const u32 words[4]) {
    if (row.wide && first + 4 <= width) {
        uint4 all;
        all.x = words[0], all.y = words[1], all.z = words[2], all.w = words[3];
        AT(uint4, row.data + 4 * first) = all;
    } else {
        UNROLL for (i32 i = 0; i < 4; i++) {
            if (first + i < width) ELEMENT(u32, row, first + i) = words[i];
        }
    }
}

DEVICE void load4(Row row, i64 first, i64 width, float values[4]) {
    u32 words[4];
    load_words(row, first, width, words);
    UNROLL for (i32 i = 0; i < 4; i++) values[i] = bits_float(words[i]);
}

DEVICE void store4(Row row, i64 first, i64 width, const float values[4]) {
    u32 words[4];
    UNROLL for (i32 i = 0; i < 4; i++) words[i] = float_bits(values[i]);
    store_words(row, first, width, words);
}

DEVICE float4 as_quad(const float values[4]) {
    float4 all;
    all.x = values[0], all.y = values[1], all.z = values[2], all.w = values[3];
    return all;
}

DEVICE float add_dot(float sum, float4 a, float4 b) {
    return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}
