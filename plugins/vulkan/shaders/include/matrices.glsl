// Cooperative matrices with f16 operands and f32 sums. Operands are staged in shared memory as
// octets. A line has an odd number of those, so that eight lines in a row lie
// in different banks.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require

// The device multiplies [M, K] by [K, N]. Each is 8 or 16.
CONSTANT(111) uint M = 16;
CONSTANT(112) uint N = 16;
CONSTANT(113) uint K = 16;

#define MatrixA coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define MatrixB coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor

#include "octets.glsl"
