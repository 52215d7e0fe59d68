// `matrix.h` on tensor cores, from sm_75. A multiply is one `mma` for each 8 columns, or more on
// Turing, whose shapes are smaller.

#define ROW_PADDING 16

// `words[part][eight]` has four of the 16 bytes of that part of one of eight rows.
typedef struct {
    u32 words[2][2];
} Left, Right;

// Each eight lanes name the rows of one of the four 8 by 16 byte matrices that `ldmatrix` loads.
DEVICE u32 shared_address(const void *first, i32 pitch, i32 row, i32 part) {
    return (u32)__cvta_generic_to_shared(first) + row * pitch + part * (FRAGMENT_BYTES / 2);
}

// An instruction takes its operand from neighbouring registers, so the two sides load in different
// orders.
DEVICE Left load_left(const void *first, i32 pitch) {
    const u32 lane = thread_index() % WARP, at = shared_address(first, pitch, lane % 16, lane / 16);
    Left x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.words[0][0]), "=r"(x.words[0][1]), "=r"(x.words[1][0]),
                   "=r"(x.words[1][1])
                 : "r"(at)
                 : "memory");
    return x;
}

DEVICE Right load_right(const void *first, i32 pitch) {
    const u32 lane = thread_index() % WARP;
    const u32 at = shared_address(first, pitch, lane / 16 * 8 + lane % 8, lane / 8 % 2);
    Right y;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(y.words[0][0]), "=r"(y.words[1][0]), "=r"(y.words[0][1]),
                   "=r"(y.words[1][1])
                 : "r"(at)
                 : "memory");
    return y;
}

DEVICE Right load_right_transposed(const void *first, i32 pitch) {
    const u32 lane = thread_index() % WARP, at = shared_address(first, pitch, lane % 16, lane / 16);
    Right y;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(y.words[0][0]), "=r"(y.words[1][0]), "=r"(y.words[0][1]),
                   "=r"(y.words[1][1])
                 : "r"(at)
                 : "memory");
    return y;
}

DEVICE IntSums multiply_int8_part(Left x, Right y, i32 part, IntSums sums) {
    UNROLL for (i32 eight = 0; eight < 2; eight++) {
#if __CUDA_ARCH__ >= 800
        i32 *top = sums.at[0] + 2 * eight, *bottom = sums.at[1] + 2 * eight;
        asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
                     "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+r"(top[0]), "+r"(top[1]), "+r"(bottom[0]), "+r"(bottom[1])
                     : "r"(x.words[part][0]), "r"(x.words[part][1]), "r"(y.words[part][eight]));
#else
        UNROLL for (i32 r = 0; r < LANE_ROWS; r++) {
            i32 *pair = sums.at[r] + 2 * eight;
            asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 "
                         "{%0, %1}, {%2}, {%3}, {%0, %1};"
                         : "+r"(pair[0]), "+r"(pair[1])
                         : "r"(x.words[part][r]), "r"(y.words[part][eight]));
        }
#endif
    }
    return sums;
}

DEVICE IntSums multiply_int8(Left x, Right y, IntSums sums) {
#if __CUDA_ARCH__ >= 800
    UNROLL for (i32 eight = 0; eight < 2; eight++) {
        i32 *top = sums.at[0] + 2 * eight, *bottom = sums.at[1] + 2 * eight;
        asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+r"(top[0]), "+r"(top[1]), "+r"(bottom[0]), "+r"(bottom[1])
                     : "r"(x.words[0][0]), "r"(x.words[0][1]), "r"(x.words[1][0]),
                       "r"(x.words[1][1]), "r"(y.words[0][eight]), "r"(y.words[1][eight]));
    }
    return sums;
#else
    return multiply_int8_part(x, y, 1, multiply_int8_part(x, y, 0, sums));
#endif
}

DEVICE Sums multiply_f16(Left x, Right y, Sums sums) {
    UNROLL for (i32 eight = 0; eight < 2; eight++) {
        float *top = sums.at[0] + 2 * eight, *bottom = sums.at[1] + 2 * eight;
#if __CUDA_ARCH__ >= 800
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
                     : "r"(x.words[0][0]), "r"(x.words[0][1]), "r"(x.words[1][0]),
                       "r"(x.words[1][1]), "r"(y.words[0][eight]), "r"(y.words[1][eight]));
#else
        UNROLL for (i32 part = 0; part < 2; part++) {
            asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                         "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                         : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
                         : "r"(x.words[part][0]), "r"(x.words[part][1]), "r"(y.words[part][eight]));
        }
#endif
    }
    return sums;
}

DEVICE u32 pack_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
#else
    return float_to_half(low) | float_to_half(high) << 16;
#endif
}

DEVICE Left left_from_sums(Sums sums) {
    Left x;
    UNROLL for (i32 part = 0; part < 2; part++) {
        UNROLL for (i32 r = 0; r < LANE_ROWS; r++) {
            x.words[part][r] = pack_halves(sums.at[r][2 * part], sums.at[r][2 * part + 1]);
        }
    }
    return x;
}
