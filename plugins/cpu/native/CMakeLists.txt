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
    int8_product.c kernels.c matmul.c movement.c panels.c pool.c product.c recurrent.c
    rowwise.c)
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
check_c_source_compiles("
  #if !defined(__x86_64__) && !defined(_M_X64)
  #error
  #endif
  int main(void) { return 0; }" TARGET_IS_X86_64)
if(TARGET_IS_X86_64 AND MSVC)
  add_kernels(avx2 /DOD_AVX2 /arch:AVX2)
elseif(TARGET_IS_X86_64)
  add_kernels(avx2 -DOD_AVX2 -mavx2 -mfma -mf16c)
endif()
