#pragma once

#include <vector>

namespace picp::runtime {

// The modules that this processor and its operating system can run, slowest first.
std::vector<const char*> instruction_sets();

}  // namespace picp::runtime
