#include "runtime/processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace picp::runtime {

// __builtin_cpu_supports knows the levels of x86-64 only from Clang 18 on, and does not link on Windows.
std::vector<const char*> instruction_sets() {
  std::vector<const char*> names{"baseline"};
#if defined(__x86_64__)
  const auto has = [](unsigned features, unsigned wanted) { return (features & wanted) == wanted; };
  unsigned basic = 0, structured = 0, extended = 0, saved, unused;
  __get_cpuid(1, &unused, &unused, &basic, &unused);
  __get_cpuid_count(7, 0, &unused, &structured, &unused, &unused);
  __get_cpuid(0x80000001, &unused, &unused, &extended, &unused);
  if (!has(basic, bit_OSXSAVE)) return names;
  asm volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));  // the registers that the operating system preserves
  constexpr unsigned ymm = 0x06, zmm = 0xe0;

  if (!has(saved, ymm) || !has(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) ||
      !has(structured, bit_AVX2 | bit_BMI | bit_BMI2) || !has(extended, bit_LZCNT))
    return names;
  names.push_back("avx2");  // x86-64-v3
  if (has(saved, zmm) && has(structured, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL))
    names.push_back("avx512");  // x86-64-v4
#endif
  return names;
}

}  // namespace picp::runtime
