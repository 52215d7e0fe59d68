// `matrix.h` on WMMA (RDNA 3 and 4, in waves of 32) and MFMA (CDNA 2 and later, in waves of 64).
//
// These give a lane one column of D = A @ B. So `right` is passed as A and `left` as B, which makes
// that a row of the sums. Terms may be summed in any order, provided both sides use the same one.

// A lane has OPERAND_WORDS of each 16 bytes of one row. RDNA 3 wants all, in both half-waves.
// Row i of D is register D_REGISTER(i) of the lanes whose COLUMN_LANE is D_LANE(i).
#if defined(__GFX11__)
#define OPERAND_WORDS 4
#define ROW_PADDING 16
#define D_LANE(i) ((i) % 2)
#define D_REGISTER(i) ((i) / 2)
#else
#define OPERAND_WORDS (64 / WARP)
#define ROW_PADDING 8
#define D_LANE(i) ((i) / LANE_COLUMNS)
#define D_REGISTER(i) ((i) % LANE_COLUMNS)
#endif

#define VECTOR_OF(type, count) type __attribute__((vector_size(sizeof(type) * (count))))
typedef VECTOR_OF(i32, OPERAND_WORDS) OperandPart;
typedef VECTOR_OF(_Float16, 4 * OPERAND_WORDS) OperandHalves;
typedef VECTOR_OF(i32, LANE_COLUMNS) IntVector;
typedef VECTOR_OF(float, LANE_COLUMNS) FloatVector;

typedef struct {
    OperandPart parts[2];
} Left, Right;

// Where this lane's words start in each 16 bytes.
DEVICE i32 first_operand_word(void) { return COLUMN_LANE * OPERAND_WORDS % 4; }

// The row of `right` that this lane must hold for the sums to come out as `sum_column` says.
DEVICE i32 right_row(void) { return column_of_lane(D_LANE(ROW_LANE), D_REGISTER(ROW_LANE)); }

DEVICE Left load_operand(const void *first, i32 pitch, i32 row) {
    const u8 *at = (const u8 *)first + row * pitch + 4 * first_operand_word();
    const Left x = {{*(const OperandPart *)at, *(const OperandPart *)(at + FRAGMENT_BYTES / 2)}};
    return x;
}
DEVICE Left load_left(const void *first, i32 pitch) { return load_operand(first, pitch, ROW_LANE); }
DEVICE Right load_right(const void *first, i32 pitch) {
    return load_operand(first, pitch, right_row());
}

DEVICE Right load_right_transposed(const void *first, i32 pitch) {
    const u8 *column = (const u8 *)first + 2 * right_row() + 2 * first_operand_word() * pitch;
    Right y;
    UNROLL for (i32 part = 0; part < 2; part++) {
        UNROLL for (i32 word = 0; word < OPERAND_WORDS; word++) {
            const u8 *at = column + (8 * part + 2 * word) * pitch;
            y.parts[part][word] = *(const u16 *)at | (u32)(*(const u16 *)(at + pitch)) << 16;
        }
    }
    return y;
}

DEVICE IntSums multiply_int8_part(Left x, Right y, i32 part, IntSums sums) {
    const OperandPart a = y.parts[part], b = x.parts[part];
    IntVector d = __builtin_bit_cast(IntVector, sums);
#if defined(__GFX11__)
    d = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, a, true, b, d, false);
#elif defined(__GFX12__)
    d = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, a, true, b, d, false);
#elif defined(__gfx90a__)
    d = __builtin_amdgcn_mfma_i32_16x16x16i8(a[0], b[0], d, 0, 0, 0);
#else
    // CDNA 3 sums 32 terms at the least, so half are zeros.
    d = __builtin_amdgcn_mfma_i32_16x16x32_i8((u32)a[0], (u32)b[0], d, 0, 0, 0);
#endif
    return __builtin_bit_cast(IntSums, d);
}

DEVICE IntSums multiply_int8(Left x, Right y, IntSums sums) {
#if WARP == 32 || defined(__gfx90a__)
    return multiply_int8_part(x, y, 1, multiply_int8_part(x, y, 0, sums));
#else
    const i64 a = __builtin_bit_cast(i64, y), b = __builtin_bit_cast(i64, x);
    const IntVector c = __builtin_bit_cast(IntVector, sums);
    return __builtin_bit_cast(IntSums, __builtin_amdgcn_mfma_i32_16x16x32_i8(a, b, c, 0, 0, 0));
#endif
}

DEVICE Sums multiply_f16(Left x, Right y, Sums sums) {
    const OperandHalves a = __builtin_bit_cast(OperandHalves, y);
    const OperandHalves b = __builtin_bit_cast(OperandHalves, x);
    FloatVector d = __builtin_bit_cast(FloatVector, sums);
#if defined(__GFX11__)
    d = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, d);
#elif defined(__GFX12__)
    d = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, d);
#else
    d = __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, d, 0, 0, 0);
#endif
    return __builtin_bit_cast(Sums, d);
}

DEVICE u32 pack_halves(float low, float high) {
    return float_to_half(low) | float_to_half(high) << 16;
}

DEVICE Left left_from_sums(Sums sums) {
    Left x;
    UNROLL for (i32 c = 0; c < LANE_COLUMNS; c += 2) {
        const i32 part = c / COLUMN_RUN, word = c % COLUMN_RUN / 2;
        const u32 own = pack_halves(sums.at[0][c], sums.at[0][c + 1]);
#if defined(__GFX11__)
        const u32 other = float_bits(SHUFFLE_XOR(bits_float(own), FRAGMENT));
        x.parts[part][word] = COLUMN_LANE ? other : own;
        x.parts[part][word + 2] = COLUMN_LANE ? own : other;
#else
        x.parts[part][word] = own;
#endif
    }
    return x;
}
