// `matrix.h` with no matrix units. A fragment stays in shared memory, where each lane reads the
// rows that its own sums need. The compiler keeps those that several multiplies share in registers.

#define ROW_PADDING 16

typedef struct {
    LOCAL const u8 *first;
    i32 pitch;
} Left, Right;

DEVICE Left load_left(LOCAL const void *first, i32 pitch) {
    const Left fragment = {(LOCAL const u8 *)first, pitch};
    return fragment;
}
DEVICE Right load_right(LOCAL const void *first, i32 pitch) { return load_left(first, pitch); }

DEVICE IntSums multiply_int8_part(Left left, Right right, i32 part, IntSums sums) {
    EACH_SUM(r, c) {
        const uint4 x = ((LOCAL const uint4 *)(left.first + sum_row(r) * left.pitch))[part];
        const uint4 y = ((LOCAL const uint4 *)(right.first + sum_column(c) * right.pitch))[part];
        const i32 sum = dot4(x.y, y.y, dot4(x.x, y.x, sums.at[r][c]));
        sums.at[r][c] = dot4(x.w, y.w, dot4(x.z, y.z, sum));
    }
    return sums;
}

DEVICE IntSums multiply_int8(Left left, Right right, IntSums sums) {
    return multiply_int8_part(left, right, 1, multiply_int8_part(left, right, 0, sums));
}
