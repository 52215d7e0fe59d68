// opdock's element types. Do not edit: framework/generate_headers.py writes this file from the
// table in opdock/dtypes.py. It has only macros, so C, C++, CUDA, OpenCL C and GLSL can all use it.
//
// OD_<name> is the type's id, which is ggml's and never changes. A block of OD_<name>_BLOCK
// consecutive elements takes OD_<name>_BLOCK_BYTES bytes. A plain type has blocks of one element.

#define OD_f32 0
#define OD_f32_BLOCK 1
#define OD_f32_BLOCK_BYTES 4

#define OD_f16 1
#define OD_f16_BLOCK 1
#define OD_f16_BLOCK_BYTES 2

#define OD_q4_0 2
#define OD_q4_0_BLOCK 32
#define OD_q4_0_BLOCK_BYTES 18

#define OD_q4_1 3
#define OD_q4_1_BLOCK 32
#define OD_q4_1_BLOCK_BYTES 20

#define OD_q5_0 6
#define OD_q5_0_BLOCK 32
#define OD_q5_0_BLOCK_BYTES 22

#define OD_q5_1 7
#define OD_q5_1_BLOCK 32
#define OD_q5_1_BLOCK_BYTES 24

#define OD_q8_0 8
#define OD_q8_0_BLOCK 32
#define OD_q8_0_BLOCK_BYTES 34

#define OD_q2_k 10
#define OD_q2_k_BLOCK 256
#define OD_q2_k_BLOCK_BYTES 84

#define OD_q3_k 11
#define OD_q3_k_BLOCK 256
#define OD_q3_k_BLOCK_BYTES 110

#define OD_q4_k 12
#define OD_q4_k_BLOCK 256
#define OD_q4_k_BLOCK_BYTES 144

#define OD_q5_k 13
#define OD_q5_k_BLOCK 256
#define OD_q5_k_BLOCK_BYTES 176

#define OD_q6_k 14
#define OD_q6_k_BLOCK 256
#define OD_q6_k_BLOCK_BYTES 210

#define OD_iq2_xxs 16
#define OD_iq2_xxs_BLOCK 256
#define OD_iq2_xxs_BLOCK_BYTES 66

#define OD_iq2_xs 17
#define OD_iq2_xs_BLOCK 256
#define OD_iq2_xs_BLOCK_BYTES 74

#define OD_iq3_xxs 18
#define OD_iq3_xxs_BLOCK 256
#define OD_iq3_xxs_BLOCK_BYTES 98

#define OD_iq1_s 19
#define OD_iq1_s_BLOCK 256
#define OD_iq1_s_BLOCK_BYTES 50

#define OD_iq4_nl 20
#define OD_iq4_nl_BLOCK 32
#define OD_iq4_nl_BLOCK_BYTES 18

#define OD_iq3_s 21
#define OD_iq3_s_BLOCK 256
#define OD_iq3_s_BLOCK_BYTES 110

#define OD_iq2_s 22
#define OD_iq2_s_BLOCK 256
#define OD_iq2_s_BLOCK_BYTES 82

#define OD_iq4_xs 23
#define OD_iq4_xs_BLOCK 256
#define OD_iq4_xs_BLOCK_BYTES 136

#define OD_i32 26
#define OD_i32_BLOCK 1
#define OD_i32_BLOCK_BYTES 4

#define OD_iq1_m 29
#define OD_iq1_m_BLOCK 256
#define OD_iq1_m_BLOCK_BYTES 56

#define OD_bf16 30
#define OD_bf16_BLOCK 1
#define OD_bf16_BLOCK_BYTES 2

#define OD_tq1_0 34
#define OD_tq1_0_BLOCK 256
#define OD_tq1_0_BLOCK_BYTES 54

#define OD_tq2_0 35
#define OD_tq2_0_BLOCK 256
#define OD_tq2_0_BLOCK_BYTES 66

#define OD_mxfp4 39
#define OD_mxfp4_BLOCK 32
#define OD_mxfp4_BLOCK_BYTES 17

#define OD_nvfp4 40
#define OD_nvfp4_BLOCK 64
#define OD_nvfp4_BLOCK_BYTES 36

// Every id is below this.
#define OD_TYPE_COUNT 41

#define OD_IS_PLAIN(id) ((id) == OD_f32 || (id) == OD_f16 || (id) == OD_i32 || (id) == OD_bf16)
