# Enables C++ and finds Python, or else sets `missing` to what this machine lacks for the kernels.
# Past this file, any failure of the build is an error.
include(CheckCXXSourceCompiles)
include(CheckLanguage)

# MSVC has no vector extensions, and GCC misaligns AVX vectors on Windows' stack.
if(WIN32 AND NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
  find_program(CMAKE_CXX_COMPILER clang++ PATHS "$ENV{ProgramFiles}/LLVM/bin")
endif()
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  set(missing "C++ compiler")
  return()
endif()
enable_language(CXX)

# The newest features that the kernels use.
check_cxx_source_compiles([[
  #include <algorithm>
  #include <bit>
  #include <span>
  typedef float Floats __attribute__((vector_size(16)));
  struct Pair { int first, second; };
  int main() {
    const auto [first, second] = Pair(0, 1);
    const Floats v{};
    const int bits[] = {std::bit_cast<int>(__builtin_shufflevector(v, v, 0, 1, 4, 5)[0]), second};
    return [&] { return first + std::ranges::min(std::span(bits)); }();
  }]] compiler_is_recent)
if(NOT compiler_is_recent OR MSVC OR (WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"))
  set(missing "GCC 12 or Clang 16, or later (on Windows, only clang++ will do)")
  return()
endif()

find_package(Python 3.12 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_FOUND)
  set(missing "headers of Python")
endif()
