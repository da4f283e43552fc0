#include "python/binding.h"

namespace {

// Which of the builds this processor and its operating system can run, slowest first.
std::vector<const char*> instruction_sets() {
  std::vector<const char*> names{"baseline"};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("x86-64-v3")) names.push_back("avx2");
  if (__builtin_cpu_supports("x86-64-v4")) names.push_back("avx512");
#endif
  return names;
}

}  // namespace

// One more expansion, so that NB_MODULE sees the name and not the macro.
#define PICP_DEFINE_MODULE(name, variable) NB_MODULE(name, variable)

PICP_DEFINE_MODULE(PICP_MODULE, module) {
  module.def("instruction_sets", &instruction_sets);
  for (auto define : picp::python::Bindings::all()) define(module);
}
