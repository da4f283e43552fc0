#include "python/binding.h"
#include "runtime/processor.h"
#include "runtime/threads.h"

namespace picp::python {
namespace {

void define_all(nb::module_& module) {
  module.def("instruction_sets", &runtime::instruction_sets);
  module.def("use_threads", [](std::uintptr_t address) { runtime::use_threads(runtime::ParallelFor(address)); });
  for (auto define : Bindings::all()) define(module);
}

}  // namespace
}  // namespace picp::python

// Every library holds all three entry points, and Python calls the one of its own name.
NB_MODULE(baseline, module) { picp::python::define_all(module); }
NB_MODULE(avx2, module) { picp::python::define_all(module); }
NB_MODULE(avx512, module) { picp::python::define_all(module); }
