#include "runtime/threads.h"

#include <atomic>
#include <exception>
#include <stdexcept>

#if !defined(_WIN32)
#include <pthread.h>
#endif

namespace picp::runtime {
namespace {

std::atomic<ParallelFor> torch_threads = nullptr;

// A forked process lacks the threads that its parent started, and GCC's OpenMP would wait for them for ever.
void give_up_threads_on_fork() {
#if !defined(_WIN32)
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { torch_threads = nullptr; });
#endif
}

struct Job {
  int count;
  void (*task)(const void*, Worker);
  const void* data;
  std::atomic_flag failed{};
  std::exception_ptr failure{};  // Torch would reduce it to an error code, and a lack of memory must reach Python.

  static void run(Index first, Index last, void* self) noexcept {
    Job& job = *static_cast<Job*>(self);
    try {
      for (Index index = first; index < last; ++index) job.task(job.data, {int(index), job.count});
    } catch (...) {
      if (!job.failed.test_and_set()) job.failure = std::current_exception();
    }
  }
};

}  // namespace

void use_threads(ParallelFor parallel_for) { torch_threads = parallel_for; }

void run_workers(int count, void (*task)(const void*, Worker), const void* data) {
  if (count <= 1) return task(data, {0, 1});
  Job job{count, task, data};
  if (const ParallelFor parallel_for = torch_threads) {
    give_up_threads_on_fork();
    if (parallel_for(0, count, 1, Job::run, &job) != 0) throw std::runtime_error("torch could not run its threads");
  } else {
    Job::run(0, count, &job);
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace picp::runtime
