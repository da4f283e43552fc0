cmake_minimum_required(VERSION 3.18)
project(picp_fast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp python/*.cpp)

# Each instruction set is a shared library of its own, built from the same sources. In a single
# library the linker would merge inline functions across sets, and run AVX-512 on any processor.
function(add_instruction_set name)
  nanobind_add_module(${name} NOMINSIZE NB_DOMAIN picp_fast ${sources})
  target_compile_definitions(${name} PRIVATE PICP_MODULE=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno ${ARGN})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  # Beside the package, not in it, so that a checkout in the working directory cannot hide them.
  install(TARGETS ${name} LIBRARY DESTINATION picp_fast_kernels)
endfunction()

add_instruction_set(baseline)  # SSE2 on x86-64, NEON on aarch64
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -march=x86-64-v3)
  add_instruction_set(avx512 -march=x86-64-v4 -mprefer-vector-width=512)
endif()
