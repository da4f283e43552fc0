cmake_minimum_required(VERSION 3.18)
project(picp_fast LANGUAGES NONE)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(toolchain.cmake)
if(missing)
  message(WARNING "Installing picp_fast without its C++ kernels: found no ${missing}.")
  return()
endif()
find_package(nanobind CONFIG REQUIRED)

include_directories(.)
file(GLOB kernel_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB common_sources CONFIGURE_DEPENDS python/*.cpp runtime/*.cpp)

# The bindings and the runtime hold no vectors, so they are compiled once.
add_library(common OBJECT ${common_sources})
target_compile_definitions(common PRIVATE PICP_EVERY_INSTRUCTION_SET NB_DOMAIN=picp_fast)
target_compile_options(common PRIVATE -Wall -Wextra $<$<CONFIG:Release>:-O1>)
target_precompile_headers(common PRIVATE python/binding.h)

# Each instruction set is a shared library of its own, built from the same sources. In a single
# library the linker would merge inline functions across sets, and run AVX-512 on any processor.
function(add_instruction_set name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE ${kernel_sources} $<TARGET_OBJECTS:common>)
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno ${ARGN})
  # This links no runtime. Clang vectorises those loops unasked, and under OpenMP cannot capture a structured binding.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fopenmp-simd>)
  target_precompile_headers(${name} PRIVATE <atomic> <cmath> <functional> <span> parallel.h)
  # Beside the package, not in it, so that a checkout in the working directory cannot hide them.
  install(TARGETS ${name} LIBRARY DESTINATION picp_fast_kernels)
endfunction()

add_instruction_set(baseline)  # SSE2 on x86-64, NEON on aarch64
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 -march=x86-64-v3)
  add_instruction_set(avx512 -march=x86-64-v4 -mprefer-vector-width=512)
endif()

get_target_property(nanobind_library baseline LINK_LIBRARIES)  # its name depends on the Python
target_link_libraries(common PRIVATE ${nanobind_library})
set_target_properties(${nanobind_library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
