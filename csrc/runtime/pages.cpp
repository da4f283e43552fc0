#include "runtime/pages.h"

#if defined(_WIN32)
#include <windows.h>
#else
#include <sys/mman.h>
#endif

namespace picp::runtime {

#if defined(_WIN32)

void* allocate_pages(Index bytes) noexcept {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void free_pages(void* data, Index) noexcept { VirtualFree(data, 0, MEM_RELEASE); }

#else

void* allocate_pages(Index bytes) noexcept {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
#if defined(MADV_HUGEPAGE)
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

void free_pages(void* data, Index bytes) noexcept { munmap(data, bytes); }

#endif

}  // namespace picp::runtime
