// Stands in for cuBLAS or hipBLAS: one kind of matmul, of f16 operands into f32.

#include "gpu.h"

#include <immintrin.h>

namespace {

#ifdef HIP
#define cublasCreate_v2 hipblasCreate
#define cublasDestroy_v2 hipblasDestroy
#define cublasSetStream_v2 hipblasSetStream
#define cublasGemmEx hipblasGemmEx
enum { NOT_INITIALIZED = 1, BAD_VALUE = 3, EXECUTION_FAILED = 5, UNSUPPORTED = 7 };
enum { AS_IT_IS = 111, TRANSPOSED = 112, F32 = 0, F16 = 2, COMPUTE_F32 = 2 };
#else
enum { NOT_INITIALIZED = 1, BAD_VALUE = 7, EXECUTION_FAILED = 13, UNSUPPORTED = 15 };
enum { AS_IT_IS = 0, TRANSPOSED = 1, F32 = 0, F16 = 2, COMPUTE_F32 = 68 };
#endif
constexpr int LANES = 8;

struct Handle {
    int device;
    Stream *stream;
};

using Half = unsigned short;

float dot(const Half *a, const Half *b, int terms) {
    const auto load = [](const Half *x) {
        return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i *>(x)));
    };
    __m256 sums = {};
    int i = 0;
    for (; i + LANES <= terms; i += LANES) sums += load(a + i) * load(b + i);
    float sum = 0;
    for (; i < terms; i++) sum += _cvtsh_ss(a[i]) * _cvtsh_ss(b[i]);
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

} // namespace

extern "C" {

int cublasCreate_v2(Handle **handle) {
    ENTER;
    if (outside_capture(nullptr)) return NOT_INITIALIZED;
    count("handles");
    return *handle = new Handle{current_device, nullptr}, OK;
}

int cublasDestroy_v2(Handle *handle) {
    ENTER;
    count("released handles");
    return delete handle, OK;
}

int cublasSetStream_v2(Handle *handle, Stream *stream) { return handle->stream = stream, OK; }

// Matrices are by columns: `c[j * ldc + i]` is row `i` of the first times row `j` of the second.
int cublasGemmEx(Handle *handle, int op_a, int op_b, int m, int n, int k, const float *alpha,
                 const Half *a, int a_type, int lda, const Half *b, int b_type, int ldb,
                 const float *beta, float *c, int c_type, int ldc, int compute, int) {
    ENTER;
    count("matmuls");
    if (has_fault("blas-fails")) return EXECUTION_FAILED;
    if (op_a != TRANSPOSED || op_b != AS_IT_IS || a_type != F16 || b_type != F16 || c_type != F32 ||
        compute != COMPUTE_F32)
        return refuse(NOT_SUPPORTED, "this kind of matmul is not emulated"), UNSUPPORTED;
    const auto inside = [&](const void *x, size_t rows, size_t stride, size_t width, size_t item) {
        return holds(handle->device, x, ((rows - 1) * stride + width) * item, true);
    };
    if (handle->device != current_device || m < 1 || n < 1 || k < 1 || lda < k || ldb < k ||
        ldc < m || !inside(a, m, lda, k, sizeof *a) || !inside(b, n, ldb, k, sizeof *b) ||
        !inside(c, n, ldc, m, sizeof *c))
        return refuse(INVALID_VALUE, "a matmul's device, sizes or memory are wrong"), BAD_VALUE;
    const int terms = k - has_fault("blas-wrong");
    const Status status = enqueue(handle->stream, [=, alpha = *alpha, beta = *beta] {
        for (size_t j = 0; j < size_t(n); j++) {
            for (size_t i = 0; i < size_t(m); i++) {
                float &out = c[j * ldc + i];
                out = alpha * dot(a + i * lda, b + j * ldb, terms) + (beta ? beta * out : 0);
            }
        }
    });
    return status ? EXECUTION_FAILED : 0;
}
}
