// Threads and their scratch memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <new>
#include <numeric>
#include <vector>

#include "runtime/threads.h"
#include "simd.h"

namespace picp {

// How many of `threads` are worth waking for `operations` scalar operations.
inline int threads_for(int threads, double operations) {
  constexpr double operations_per_thread = 1 << 16;
  return int(std::clamp(operations / operations_per_thread, 1.0, double(std::max(threads, 1))));
}

// Calls body(worker) for each of `threads` workers. They may run in turn, so none may wait for another.
template <class Body>
void parallel(int threads, const Body& body) {
  runtime::run_workers(
      threads, [](const void* body, Worker worker) { (*static_cast<const Body*>(body))(worker); }, &body);
}

// Calls body(i) for each i below `count`, in vectors. No call may depend on another.
template <class Body>
void for_each_index(Index count, int threads, Body body) {
  parallel(threads_for(threads, 2.0 * count), [=](Worker worker) {
    const auto [first, last] = worker.share(count);
    const Index begin = first, end = last;
    const Body local = body;  // which no store can alias
#pragma omp simd
    for (Index i = begin; i < end; ++i) local(i);
  });
}

// The sum of term(i) for each i below `count`, in double.
template <class Term>
double sum_over(Index count, int threads, Term term) {
  std::vector<double> parts(threads_for(threads, 2.0 * count));
  parallel(int(parts.size()), [&, term](Worker worker) {
    const auto [first, last] = worker.share(count);
    std::array<double, 2 * lanes> sums{};  // side by side, so that the compiler may use vectors
    Index i = first;
    for (; i + Index(sums.size()) <= last; i += sums.size())
#pragma omp simd
      for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += term(i + lane);
    for (; i < last; ++i) sums[0] += term(i);
    parts[worker.index] = std::accumulate(sums.begin(), sums.end(), 0.0);
  });
  return std::accumulate(parts.begin(), parts.end(), 0.0);
}

// Memory that a kernel keeps between calls, since fresh pages cost more than the work done in them.
// Declare one `static thread_local`. Contents are undefined, and one more vector is readable at the end.
template <class T>
class Scratch {
 public:
  T* reserve(Index count) {
    const Index needed = count + lanes_of<T>;
    if (sanitized ? needed != capacity_ : needed > capacity_) {  // spare room would hide an overrun
      capacity_ = 0;
      data_.reset();
      data_.reset(new (cache_line) T[needed]());
      capacity_ = needed;
    }
    return data_.get();
  }

 private:
  static constexpr std::align_val_t cache_line{64};
  struct Free {
    void operator()(T* data) const { ::operator delete[](data, cache_line); }
  };
  std::unique_ptr<T[], Free> data_;
  Index capacity_ = 0;
};

// Treats denormals as zero on this thread while it lives. Weight decay produces them, and x86
// processors take up to a hundred times longer on each.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace picp
