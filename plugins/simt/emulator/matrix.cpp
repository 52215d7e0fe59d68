// The matrix instructions, D = A @ B + C, with the layouts that their vendors document. Nothing
// here comes from the kernels' prelude, so a prelude that misreads a layout gets wrong results.
//
// NVIDIA's are from the PTX ISA 9, by section. They agree with the traits in CUTLASS's
// `mma_traits_sm75.hpp` and `mma_traits_sm80.hpp`. AMD's are from the ISA guides of RDNA4 and of
// MI300 (CDNA 3), by section. RDNA 3's and CDNA 2's are from `matrix_calculator.py` in AMD's Matrix
// Instruction Calculator. RDNA 3's agree with the GFX11 atom in ROCm's FlyDSL.

#include "fibers.h"
#include "gpu.h"

#include <cmath>
#include <cstring>
#include <immintrin.h>

namespace matrix {

constexpr int MOST_ROWS = 16, MOST_TERMS = 32, VECTOR_FLOATS = 8;
constexpr float SMALLEST_NORMAL_HALF = 0x1p-14f;

struct Cell {
    int row, col;
};
// Element `i` of a lane, counted from the low bits of its first register.
struct Slot {
    int lane, i;
};

// Which cell of a matrix each element of each lane is.
struct Layout {
    int elements = 0;     // In each lane.
    int owners = 0;       // Lanes past these must repeat the first ones.
    short cells[64 * 16]; // By lane and element: row * columns + col.
};

struct Instruction {
    int m, n, k;
    bool integer;
    Layout a, b, c;
};

// NVIDIA gives the cell of each element.
using PtxFormula = Cell (*)(int groupID, int threadID_in_group, int i);

Layout ptx_layout(int rows, int columns, PtxFormula formula) {
    Layout layout{rows * columns / 32, 32, {}};
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < layout.elements; i++) {
            const Cell cell = formula(lane >> 2, lane % 4, i);
            layout.cells[lane * layout.elements + i] = cell.row * columns + cell.col;
        }
    return layout;
}

Instruction ptx(int m, int n, int k, bool integer, PtxFormula a, PtxFormula b, PtxFormula c) {
    return {m, n, k, integer, ptx_layout(m, k, a), ptx_layout(k, n, b), ptx_layout(m, n, c)};
}

// AMD gives the slot of each cell. A and B have one formula, of A's row or B's column, and of k.
using AmdFormula = Slot (*)(int, int);

Layout amd_layout(int rows, int columns, int owners, AmdFormula formula, bool swapped = false) {
    Layout layout{rows * columns / owners, owners, {}};
    for (int row = 0; row < rows; row++)
        for (int col = 0; col < columns; col++) {
            const Slot slot = swapped ? formula(col, row) : formula(row, col);
            layout.cells[slot.lane * layout.elements + slot.i] = row * columns + col;
        }
    return layout;
}

Instruction amd(int k, bool integer, int wave, int owners, AmdFormula input, AmdFormula output) {
    const Layout a = amd_layout(16, k, owners, input), b = amd_layout(k, 16, owners, input, true);
    return {16, 16, k, integer, a, b, amd_layout(16, 16, wave, output)};
}

int bit(int x, int at) { return x >> at & 1; }

// Sections 9.7.14.5.7 to 9.7.14.5.10 all give the accumulators of m16n8 so.
Cell m16n8_sums(int g, int t, int i) { return {i < 2 ? g : g + 8, t * 2 + (i & 1)}; }
// MI300's 7.1.4.2, "Output layout", for one block of 16 by 16, and the calculator's
// `InstCalcGfx9.__get_output_reg_lanes`.
Slot mfma_sums(int i, int j) { return {16 * (i / 4) + j, i % 4}; }

Instruction describe(MatrixInstruction which) {
    switch (which) {
    case MMA_M8N8K16_S8: // 9.7.14.5.3, "Matrix Fragments for mma.m8n8k16"
        return ptx(
            8, 8, 16, true, [](int g, int t, int i) { return Cell{g, t * 4 + i}; },
            [](int g, int t, int i) { return Cell{t * 4 + i, g}; },
            [](int g, int t, int i) { return Cell{g, t * 2 + i}; });
    case MMA_M16N8K8_F16: // 9.7.14.5.7, "Matrix Fragments for mma.m16n8k8"
        return ptx(
            16, 8, 8, false,
            [](int g, int t, int i) { return Cell{i < 2 ? g : g + 8, t * 2 + (i & 1)}; },
            [](int g, int t, int i) { return Cell{t * 2 + i, g}; }, m16n8_sums);
    case MMA_M16N8K16_F16: // 9.7.14.5.8, "... for mma.m16n8k16 with floating point type"
        return ptx(
            16, 8, 16, false,
            [](int g, int t, int i) {
                const bool upper = i < 2 || (4 <= i && i < 6);
                return Cell{upper ? g : g + 8, t * 2 + (i & 1) + (i < 4 ? 0 : 8)};
            },
            [](int g, int t, int i) { return Cell{t * 2 + (i & 1) + (i < 2 ? 0 : 8), g}; },
            m16n8_sums);
    case MMA_M16N8K16_S8: // 9.7.14.5.9, "... for mma.m16n8k16 with integer type"
        return ptx(
            16, 8, 16, true,
            [](int g, int t, int i) { return Cell{i < 4 ? g : g + 8, t * 4 + (i & 3)}; },
            [](int g, int t, int i) { return Cell{t * 4 + i, g}; }, m16n8_sums);
    case MMA_M16N8K32_S8: // 9.7.14.5.10, "Matrix Fragments for mma.m16n8k32"
        return ptx(
            16, 8, 32, true,
            [](int g, int t, int i) {
                const bool upper = i < 4 || (8 <= i && i < 12);
                return Cell{upper ? g : g + 8, t * 4 + (i & 3) + (i < 8 ? 0 : 16)};
            },
            [](int g, int t, int i) { return Cell{t * 4 + (i & 3) + (i < 4 ? 0 : 16), g}; },
            m16n8_sums);
    case RDNA3_WMMA_F16: // `InstCalcGfx11.__get_input_reg_lanes` and `__get_output_reg_lanes`
    case RDNA3_WMMA_IU8:
        return amd(
            16, which == RDNA3_WMMA_IU8, 32, 16, [](int i, int k) { return Slot{i, k}; },
            [](int i, int j) { return Slot{(16 * i + j) % 32, i / 2}; });
    case RDNA4_WMMA_F16: // RDNA4's 7.12.2, "Matrix Element Storage in VGPRs", for wave32
    case RDNA4_WMMA_IU8: {
        const AmdFormula halves = [](int row, int col) {
            const int vgpr = bit(col, 3) << 1 | bit(col, 1);
            return Slot{bit(col, 2) << 4 | row, 2 * vgpr + bit(col, 0)};
        };
        const AmdFormula bytes = [](int row, int col) {
            return Slot{bit(col, 3) << 4 | row, 4 * bit(col, 2) + (col & 3)};
        };
        const bool integer = which == RDNA4_WMMA_IU8;
        return amd(16, integer, 32, 32, integer ? bytes : halves,
                   [](int row, int col) { return Slot{bit(row, 3) << 4 | col, row & 7}; });
    }
    case MFMA_16X16X16_F16: // MI300's 7.1.4.1, "Input layout", with K / 4 terms in a lane
    case MFMA_16X16X16_I8:  // `InstCalcGfx9.__get_input_reg_lanes`, which has the same rule
        return amd(
            16, which == MFMA_16X16X16_I8, 64, 64,
            [](int i, int k) { return Slot{k / 4 * 16 + i, k % 4}; }, mfma_sums);
    case MFMA_16X16X32_I8:
        return amd(
            32, true, 64, 64, [](int i, int k) { return Slot{k / 8 * 16 + i, k % 8}; }, mfma_sums);
    default: return {}; // A load.
    }
}

// 9.7.14.5.15, "Warp-level matrix load instruction: ldmatrix". Each eight lanes give the rows of
// one matrix, and each four lanes get a row of it, or with `.trans` a column.
void load(const MatrixOperands *lanes, bool transposed) {
    for (int lane = 0; lane < 32; lane++)
        for (int matrix = 0; matrix < 4; matrix++)
            for (int i = 0; i < 2; i++) {
                Cell cell = {lane / 4, lane % 4 * 2 + i};
                if (transposed) cell = {cell.col, cell.row};
                static_cast<short *>(lanes[lane].d)[2 * matrix + i] =
                    static_cast<const short *>(lanes[8 * matrix + cell.row].a)[cell.col];
            }
}

// Gives false if two lanes that must hold the same elements do not.
bool gather(const Layout &layout, bool integer, const MatrixOperands *lanes, int warp,
            const void *MatrixOperands::*operand, float *values) {
    const short *cell = layout.cells;
    for (int lane = 0; lane < layout.owners; lane++) {
        const auto *bytes = static_cast<const signed char *>(lanes[lane].*operand);
        const auto *halves = static_cast<const unsigned short *>(lanes[lane].*operand);
        if (integer)
            for (int i = 0; i < layout.elements; i++) values[*cell++] = bytes[i];
        else
            for (int i = 0; i < layout.elements; i++) values[*cell++] = _cvtsh_ss(halves[i]);
    }
    for (int lane = layout.owners; lane < warp; lane++) {
        const size_t size = layout.elements * (integer ? 1 : 2);
        if (memcmp(lanes[lane].*operand, lanes[lane % layout.owners].*operand, size)) return false;
    }
    return true;
}

// PyTorch's "Numerical accuracy" notes that an MI200 takes subnormal f16 operands for zeros. An
// MI300 keeps them, by its section 7.3.
void flush_subnormals(float *values, int count) {
    for (int i = 0; i < count; i++)
        if (std::abs(values[i]) < SMALLEST_NORMAL_HALF) values[i] = 0;
}

// No vendor promises how a unit rounds, and RDNA 3 misses even sums of small integers, as measured
// in ROCm/rocm-systems#12056. This stands for that, but does not give the same bits.
float add_inexactly(float c, float product) {
    const float d = c + product;
    return product && std::isfinite(d) ? std::nextafter(d, 0.0f) : d;
}

// Sums of so few products of bytes are exact in f32.
void multiply(const Instruction &shape, const float *a, const float *b, float *products) {
    for (int col = 0; col < shape.n; col += VECTOR_FLOATS)
        for (int row = 0; row < shape.m; row += 4) {
            __m256 s0 = {}, s1 = {}, s2 = {}, s3 = {};
            const float *x = a + row * shape.k;
            for (int k = 0; k < shape.k; k++) {
                const __m256 y = _mm256_loadu_ps(b + k * shape.n + col);
                s0 += x[k] * y, s1 += x[shape.k + k] * y;
                s2 += x[2 * shape.k + k] * y, s3 += x[3 * shape.k + k] * y;
            }
            float *first = products + row * shape.n + col;
            _mm256_storeu_ps(first, s0), _mm256_storeu_ps(first + shape.n, s1);
            _mm256_storeu_ps(first + 2 * shape.n, s2), _mm256_storeu_ps(first + 3 * shape.n, s3);
        }
}

} // namespace matrix

const char *run_matrix(MatrixInstruction which, const MatrixOperands *lanes, bool faulty) {
    using namespace matrix;
    if (which == LDMATRIX_X4 || which == LDMATRIX_X4_TRANS)
        return load(lanes, which == LDMATRIX_X4_TRANS), nullptr;
    static Instruction known[MATRIX_INSTRUCTIONS];
    if (!known[which].k) known[which] = describe(which);
    const Instruction &shape = known[which];
    const int warp = shape.c.owners;

    float a[MOST_ROWS * MOST_TERMS], b[MOST_TERMS * MOST_ROWS], products[MOST_ROWS * MOST_ROWS];
    if (!gather(shape.a, shape.integer, lanes, warp, &MatrixOperands::a, a) ||
        !gather(shape.b, shape.integer, lanes, warp, &MatrixOperands::b, b))
        return "the half-waves hold different operands of a WMMA";
    static const bool is_mi200 = strstr(setting("TARGET"), "gfx90a");
    if (is_mi200 && which == MFMA_16X16X16_F16)
        flush_subnormals(a, shape.m * shape.k), flush_subnormals(b, shape.k * shape.n);
    multiply(shape, a, b, products);
    products[1] += faulty;
    const short *cell = shape.c.cells;
    for (int lane = 0; lane < warp; lane++) {
        const void *c = lanes[lane].c;
        void *d = lanes[lane].d;
        for (int i = 0; i < shape.c.elements; i++, cell++) {
            if (shape.integer)
                static_cast<int *>(d)[i] = static_cast<const int *>(c)[i] + int(products[*cell]);
            else if (which == RDNA3_WMMA_F16)
                static_cast<float *>(d)[i] =
                    add_inexactly(static_cast<const float *>(c)[i], products[*cell]);
            else
                static_cast<float *>(d)[i] = static_cast<const float *>(c)[i] + products[*cell];
        }
    }
    return nullptr;
}
