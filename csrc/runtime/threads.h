// The kernels borrow torch's threads. A pool of their own would compete with it for the cores, and a second OpenMP
// runtime beside torch's can crash the process.
#pragma once

#include <utility>

#include "index.h"

namespace picp {

// One of the threads that run a kernel. Work is split statically, so the same thread count gives the same bits.
struct Worker {
  int index, count;

  // This thread's even share [first, last) of `items`.
  std::pair<Index, Index> share(Index items) const { return {items * index / count, items * (index + 1) / count}; }
};

namespace runtime {

// The type of `torch_parallel_for`, in torch's stable C interface.
using ParallelFor = std::int32_t (*)(Index begin, Index end, Index grain, void (*run)(Index, Index, void*), void* data);

// Until this is called, workers run in turn on the calling thread.
void use_threads(ParallelFor parallel_for);

// Calls task(data, worker) for each of `count` workers, or for one if that is less. Worker 0 runs on the calling
// thread. If workers throw, one of their exceptions is thrown from here.
void run_workers(int count, void (*task)(const void* data, Worker), const void* data);

}  // namespace runtime
}  // namespace picp
