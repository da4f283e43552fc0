// Memory for output tensors: whole pages, lent out and taken back when a tensor's storage dies.
// In Python the taking back would be a finalizer, which swallows the KeyboardInterrupt of a Ctrl-C that falls in it.
// All of this runs under the GIL, so a fork never finds it half done.
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <list>

#include "python/binding.h"
#include "runtime/pages.h"

namespace picp::python {
namespace {

constexpr Index granule = 1 << 17, huge_page = 1 << 21;
constexpr Index most_idle = Index(1) << 31;
constexpr Index most_slack = 1 << 29;  // above what was ever in use at once
constexpr Index largest_growing = 1 << 26;

// Untouched pages cost nothing, so a block has room to grow: the next batch or grid is often a little larger.
struct Block {
  void* data;
  Index capacity;
  Index size;                          // the most that it has held, and so the memory that it takes
  Index spare = 0;                     // the part of that which its present tensor does not need
  std::list<Block>::iterator place{};  // stays valid as the block moves between lists
};

class Pool {
 public:
  Block* lend(Index wanted) {
    // Whole huge pages, unless they would add more than a third. Such a block gets no room to grow either, since the
    // system would put a huge page under its end.
    const bool ragged = 3 * round_up(wanted, huge_page) > 4 * wanted;
    const Index size = round_up(wanted, ragged ? granule : huge_page);
    const bool grows = size < largest_growing && !(ragged && wanted > huge_page / 2);
    const Index peak = std::max(peak_bytes_, lent_bytes_ - spare_bytes_ + size), slack = std::min(peak / 2, most_slack);
    auto block = closest(size, size + std::clamp<Index>(slack - spare_bytes_, 0, size));
    if (block == idle_.end()) {
      trim(peak + slack - lent_bytes_ - size);
      block = allocate(grows ? Index(std::bit_ceil(std::size_t(size))) : size);
    }
    lent_.splice(lent_.begin(), idle_, block), idle_bytes_ -= block->size;
    block->size = std::max(block->size, size), block->spare = block->size - size;
    lent_bytes_ += block->size, spare_bytes_ += block->spare, peak_bytes_ = peak;
    trim(peak + slack - lent_bytes_);
    return &*block;
  }

  void take_back(Block* block) noexcept {
    idle_.splice(idle_.begin(), lent_, block->place);
    idle_bytes_ += block->size, lent_bytes_ -= block->size, spare_bytes_ -= block->spare;
    trim(most_idle);
  }

  Index release() {
    const Index freed = idle_bytes_;
    trim(0);
    peak_bytes_ = lent_bytes_;
    return freed;
  }

 private:
  // The idle block that is nearest to `size`, of those that can hold it and take no more than `most`.
  std::list<Block>::iterator closest(Index size, Index most) {
    auto best = idle_.end();
    for (auto block = idle_.begin(); block != idle_.end(); ++block) {
      if (block->size == size) return block;
      if (block->capacity < size || block->size > most) continue;
      if (best == idle_.end() || std::abs(block->size - size) < std::abs(best->size - size)) best = block;
    }
    return best;
  }

  std::list<Block>::iterator allocate(Index capacity) {
    std::list<Block> node{{nullptr, capacity, 0}};
    void*& data = node.front().data = runtime::allocate_pages(capacity);
    if (!data) trim(0), data = runtime::allocate_pages(capacity);
    if (!data) {
      PyErr_Format(PyExc_MemoryError, "cannot allocate %lld bytes for an output tensor",
                   static_cast<long long>(capacity));
      throw nb::python_error();
    }
    idle_.splice(idle_.begin(), node);
    return idle_.front().place = idle_.begin();
  }

  void trim(Index idle_bytes) noexcept {
    for (; idle_bytes_ > std::max<Index>(idle_bytes, 0); idle_.pop_back()) {
      runtime::free_pages(idle_.back().data, idle_.back().capacity);
      idle_bytes_ -= idle_.back().size;
    }
  }

  // The most recent first: it may still be in cache. Blocks move between the lists with no allocation, which could
  // fail.
  std::list<Block> idle_, lent_;
  Index idle_bytes_ = 0, lent_bytes_ = 0, spare_bytes_ = 0, peak_bytes_ = 0;
};

Pool& pool = *new Pool;  // never destroyed, since tensors can outlive this library's statics

nb::ndarray<nb::memview, std::uint8_t> lend(Index bytes) {
  require(0 < bytes && bytes < Index(1) << 62, "the size of a tensor is out of range");
  Block* block = pool.lend(bytes);
  const nb::capsule lease(block, [](void* block) noexcept { pool.take_back(static_cast<Block*>(block)); });
  return {block->data, {std::size_t(bytes)}, lease};
}

const Bindings bindings{[](nb::module_& m) {
  m.def("lend", &lend);
  m.def("release", [] { return pool.release(); });
}};

}  // namespace
}  // namespace picp::python
