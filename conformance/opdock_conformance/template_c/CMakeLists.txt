cmake_minimum_required(VERSION 3.20)
project(opdock_example LANGUAGES C)

option(SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

# Without a build type, CMake would not optimize.
set(CMAKE_BUILD_TYPE Release CACHE STRING "")

add_library(backend MODULE device.c kernels.c)
set_target_properties(backend PROPERTIES
  PREFIX "" SUFFIX ".so"
  C_STANDARD 11 C_VISIBILITY_PRESET hidden)

if(NOT MSVC)
  # Never add -ffast-math: the ops must carry NaN and infinities.
  target_compile_options(backend PRIVATE
    -g -Wall -Wextra -Wno-unused-parameter
    # pip shows no warnings without -v, so those that are always bugs are errors.
    -Werror=implicit-function-declaration -Werror=incompatible-pointer-types -Werror=return-type)
  target_link_libraries(backend PRIVATE m)
endif()

if(SANITIZE)
  set(SANITIZERS -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(backend PRIVATE ${SANITIZERS} -fno-omit-frame-pointer)
  target_link_options(backend PRIVATE ${SANITIZERS})
endif()

install(TARGETS backend LIBRARY DESTINATION opdock_example)
install(FILES plugin.py DESTINATION opdock_example)
