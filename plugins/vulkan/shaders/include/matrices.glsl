// Cooperative matrices with f16 operands and f32 sums. Operands are staged in shared memory as
// octets: eight f16 in a uvec4. A line has an odd number of those, so that eight lines in a row lie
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

const uint OCTET = 8;

uvec4 to_octet(vec4 low, vec4 high) {
    return uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy),
                 packHalf2x16(high.zw));
}

// Whether one of them is NaN or may have overflowed. A driver may round an overflow down to the
// largest f16, so that counts too.
bool is_spoiled(uvec4 octet) {
    const uint SIGNS = 0x80008000u, LARGEST = 0x7BFF7BFFu;
    uvec4 carried = (octet & ~SIGNS) + (SIGNS - LARGEST);
    return ((carried.x | carried.y | carried.z | carried.w) & SIGNS) != 0;
}
