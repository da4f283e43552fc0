// Threads and their scratch memory. The OpenMP pool is torch's own, since torch is loaded first.
#pragma once

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <exception>
#include <memory>
#include <new>
#include <numeric>
#include <vector>

#include "simd.h"

namespace picp {

// One thread of a team. Work is split statically, so the same thread count gives the same bits.
struct Worker {
  int index, count;

  // This thread's even share [first, last) of `items`.
  std::pair<Index, Index> share(Index items) const { return {items * index / count, items * (index + 1) / count}; }
};

// How many of `threads` are worth waking for `operations` scalar operations.
inline int threads_for(int threads, double operations) {
  constexpr double operations_per_thread = 1 << 16;
  return int(std::clamp(operations / operations_per_thread, 1.0, double(std::max(threads, 1))));
}

// Whether this process was forked from one whose kernels had started threads. GCC's OpenMP would wait for them for
// ever.
inline bool threads_are_lost() {
  static bool lost = false;
  [[maybe_unused]] static const int watching = pthread_atfork(nullptr, nullptr, [] { lost = true; });
  return lost;
}

// Runs body(worker) on at most `threads` threads. An exception cannot leave an OpenMP region, so it
// is carried out by hand: running out of memory must reach Python as an error.
template <class Body>
void parallel(int threads, Body&& body) {
  if (threads <= 1 || threads_are_lost()) return body(Worker{0, 1});
  std::exception_ptr failure;
  // The whole pool wakes: GCC's OpenMP would end the threads that a smaller team leaves out, scratch and all.
#pragma omp parallel num_threads(std::max(threads, omp_get_max_threads()))
  try {
    const Worker worker{omp_get_thread_num(), std::min(threads, omp_get_num_threads())};
    if (worker.index < worker.count) body(worker);
  } catch (...) {
#pragma omp critical(picp_failure)
    failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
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
