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
    attention.c cache_blocks.c cache_tiles.c convert.c elementwise.c experts.c formats.c
    int8_product.c kernels.c matmul.c movement.c panels.c pool.c processor.c product.c quantize.c
    recurrent.c rowwise.c)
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

include(CheckCSourceCompiles)
function(check_target result condition)
  check_c_source_compiles("#if !(${condition})\n#error\n#endif\nint main(void) { return 0; }" ${result})
endfunction()
check_target(TARGET_IS_X86_64 "defined(__x86_64__) || defined(_M_X64)")
check_target(TARGET_IS_ARM64 "defined(__aarch64__)")

include(CheckCCompilerFlag)
set(AVX2 -DOD_AVX2 -mavx2 -mfma -mf16c)
if(TARGET_IS_X86_64 AND MSVC)
  add_kernels(avx2 /DOD_AVX2 /arch:AVX2)
  add_kernels(avx512 /DOD_AVX2 /DOD_AVX512 /arch:AVX512)
elseif(TARGET_IS_X86_64)
  add_kernels(avx2 ${AVX2})
  check_c_compiler_flag(-mavx512vnni COMPILER_HAS_VNNI)
  if(COMPILER_HAS_VNNI)
    add_kernels(avx512 ${AVX2} -DOD_AVX512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni)
  endif()
elseif(TARGET_IS_ARM64)
  add_kernels(neon -DOD_NEON -march=armv8.2-a+dotprod)
endif()
