cmake_minimum_required(VERSION 3.20)
project(opdock_cpu LANGUAGES NONE)

include(CheckLanguage)
check_language(C)
if(NOT CMAKE_C_COMPILER)
  message(WARNING "No C compiler: opdock will have the `reference` device, but not `cpu`.")
  return()
endif()
enable_language(C)
find_package(Threads REQUIRED)

# The same sources make one library for each instruction set. The plugin picks one at run time.
function(add_kernels isa)
  add_library(${isa} MODULE
    attention.c cache_blocks.c cache_tiles.c codebook_formats.c codebooks.c convert.c device.c
    elementwise.c encoding.c experts.c formats.c int8_matmul.c matmul.c matmul_band.c movement.c
    panels.c pool.c processor.c quantize.c recurrent.c rowwise.c)
  target_include_directories(${isa} PRIVATE ../../../framework/opdock/include)
  set_target_properties(${isa} PROPERTIES
    PREFIX "kernels_" SUFFIX ".native"
    C_STANDARD 11 C_VISIBILITY_PRESET hidden)
  target_link_libraries(${isa} PRIVATE Threads::Threads)
  if(MSVC)
    target_compile_options(${isa} PRIVATE /experimental:c11atomics /fp:precise ${ARGN})
  else()
    # A compiler that fuses multiplies and adds on its own would break batch invariance.
    target_compile_options(${isa} PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno ${ARGN})
    target_link_libraries(${isa} PRIVATE m)
  endif()
  install(TARGETS ${isa} LIBRARY DESTINATION opdock_cpu)
endfunction()

add_kernels(portable)

# A build for each set whose most demanding intrinsic this compiler takes, for this target.
include(CheckCSourceCompiles)
function(add_if_possible isa header expression)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  set(source "#include <${header}>\nint main(int n, char **p) { return ${expression}; }")
  check_c_source_compiles("${source}" CAN_BUILD_${isa})
  if(CAN_BUILD_${isa})
    add_kernels(${isa} ${ARGN})
  endif()
endfunction()

if(MSVC)
  set(AVX2 /arch:AVX2)
  set(AVX512 /arch:AVX512)
else()
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni)
  add_if_possible(neon arm_neon.h
    "vaddvq_s32(vdotq_laneq_s32(vdupq_n_s32(n), vdupq_n_s8(n), vdupq_n_s8(n), 0))"
    -DOD_NEON -march=armv8.2-a+dotprod)
endif()
add_if_possible(avx2 immintrin.h
  "_mm256_movemask_ps(_mm256_cvtph_ps(_mm_set1_epi32(n)))"
  -DOD_AVX2 ${AVX2})
add_if_possible(avx512 immintrin.h
  "_mm512_reduce_add_epi32(_mm512_dpbusd_epi32(*(__m512i *)p, *(__m512i *)p, *(__m512i *)p))"
  -DOD_AVX2 -DOD_AVX512 ${AVX512})
