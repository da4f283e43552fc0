// Memory straight from the operating system, which gets it back the moment that it is freed.
#pragma once

#include "index.h"

namespace picp::runtime {

// Null if there is no room.
void* allocate_pages(Index bytes) noexcept;
void free_pages(void* data, Index bytes) noexcept;

}  // namespace picp::runtime
