#include "multigrid.h"

#include <atomic>
#include <cmath>
#include <limits>

#include "cycle.h"

namespace picp::multigrid {
namespace {

constexpr double least_reduction = 1e-4;  // of the residual, that one pass in float is asked for

template <class T>
class Solver {
 public:
  Solver(const Plan& plan, Arena& arena, int threads)
      : cycle_(plan, arena, threads), size_(plan.channels * plan.grids[0].points.count()), threads_(threads) {
    volumes_ = arena.take<float>(size_), direction_ = arena.take<float>(size_);
    if constexpr (std::is_same_v<T, float>)
      r_ = left_ = cycle_.finest().r;  // a single pass can overwrite it
    else
      r_ = arena.take<T>(size_), left_ = arena.take<T>(size_);
  }

  // `proceed` is asked before each cycle.
  std::optional<Failure> correct(const System<T>& sample, const T* u, const Sources<T>& source, const Goal& goal, T* e,
                                 auto&& proceed) {
    auto linearise = [&](auto start, T* r) {
      each([=](Index i) { e[i] = start(i); });
      constrain(sample, e, threads_);
      return free_residual<T>(sample, e, source, {r}, threads_);
    };
    if (goal.against_zero) linearise([](Index) { return T(0); }, left_);
    if (!linearise([=](Index i) { return u[i]; }, r_)) return Failure{0, 0, NAN};
    cycle_.set_up(sample);
    volumes(cycle_.finest().system, volumes_, threads_);
    absorption_ = goal.anchored && sample.floats() ? absorption(sample, threads_) : 0;

    each([=](Index i) { e[i] -= u[i]; });
    if (goal.tolerance == 0) return iterate(r_, goal.cycles, 0, e, proceed), std::nullopt;

    // Rounding e to float alone would leave more than the tolerance, so passes in float correct it in turn.
    const double of_zero = goal.against_zero ? norm(left_) : 0;
    double left = norm(r_);
    const double size = of_zero > 0 ? of_zero : left;
    const System<T> homogeneous = sample.homogeneous();
    each([=](Index i) { e[i] = 0; });
    for (Index cycles = 0; !(left <= goal.tolerance * size && std::isfinite(left)); left = norm(left_)) {
      if (cycles >= goal.cycles || !std::isfinite(left)) return Failure{0, cycles, left / size};
      const double reduction = std::max(goal.tolerance * size / left / 2, least_reduction);
      cycles += std::max<Index>(iterate(cycles ? left_ : r_, goal.cycles - cycles, reduction, e, proceed), 1);
      if (!proceed()) return {};
      absorbing_residual(homogeneous, e, as_source(homogeneous, r_), left_);
    }
    each([=, start = left_](Index i) { start[i] = u[i]; });
    constrain(sample, left_, threads_);
    each([=, start = left_](Index i) { e[i] += start[i] - u[i]; });
    return {};
  }

 private:
  // Adds to e the steps of conjugate gradients on `residual`, until it has shrunk by `reduction`. Returns their count.
  Index iterate(const T* residual, Index cycles, double reduction, T* e, auto&& proceed) {
    Cycle::Level& level = cycle_.finest();
    float* const r = level.r;
    // Units can be extreme.
    const double mean = sum_over(size_, threads_, [=](Index i) { return std::abs(residual[i]); }) / size_;
    const double unit = std::max<double>(mean, std::numeric_limits<T>::min());
    each([=, scale = T(1 / unit)](Index i) { r[i] = float(scale * residual[i]); });

    const double goal = reduction > 0 ? reduction * reduction * dot(r, r) : 0;
    auto ratio = [](double numerator, double denominator) { return denominator > 0 ? numerator / denominator : 0; };
    double previous = 0;
    for (Index taken = 0; taken < cycles; ++taken) {
      if ((reduction > 0 && taken > 0 && !(dot(r, r) > goal)) || !proceed()) return taken;
      cycle_.run();
      const double product = dot(r, level.e);
      if (taken > 0)
        each([z = level.e, last = direction_, kept = float(ratio(product, previous))](Index i) {
          z[i] += kept * last[i];
        });
      std::swap(direction_, level.e), previous = product;
      const float *direction = direction_, *change = level.spare;
      absorbing_residual(level.system, direction, {}, level.spare);
      const double length = ratio(product, -dot(direction, change));
      each([=, step = T(length * unit)](Index i) { e[i] += step * direction[i]; });
      if (taken + 1 < cycles) each([=, step = float(length)](Index i) { r[i] += step * change[i]; });
    }
    return cycles;
  }

  template <class U>
  void absorbing_residual(const System<U>& system, const U* e, const Sources<U>& source, U* out) {
    steady::free_residual<U>(system, e, source, {out}, threads_);
    if (absorption_ > 0) each([=, rate = U(absorption_)](Index i) { out[i] -= rate * e[i]; });
  }

  double dot(const auto* a, const auto* b) const {
    return sum_over(size_, threads_, [=, volumes = volumes_](Index i) { return double(volumes[i] * a[i]) * b[i]; });
  }
  double norm(const T* r) const { return std::sqrt(dot(r, r)); }
  void each(auto body) const { for_each_index(size_, threads_, body); }

  Cycle cycle_;
  const Index size_;
  const int threads_;
  float *volumes_, *direction_;
  T *r_, *left_;  // the residual of u, and what e leaves of it
  double absorption_ = 0;
};

// How many samples run side by side, each on one thread. One means that all threads share each sample in turn, which is
// for samples that keep more threads busy that way, or whose workspaces would be large.
int solver_count(const Plan& plan, Index batch, int threads) {
  const Index size = plan.channels * plan.grids[0].points.count();
  const int side_by_side = int(std::clamp<Index>(batch, 1, threads));
  return size >= 1 << 20 || side_by_side < threads_for(threads, 2.0 * size) ? 1 : side_by_side;
}

template <class T>
Index bytes_per_solver(const Plan& plan) {
  Arena counter;
  const Solver<T> solver(plan, counter, 1);
  return counter.used();
}

}  // namespace

template <class T>
Index workspace_bytes(const Plan& plan, Index batch, int threads) {
  return solver_count(plan, batch, threads) * bytes_per_solver<T>(plan);
}

template <class T>
std::optional<Failure> correct(const Plan& plan, const System<T>& system, Samples<T> u, const Sources<T>& source,
                               const Goal& goal, T* out, std::byte* workspace, const std::function<void()>& poll,
                               int threads) {
  const int count = solver_count(plan, system.batch, threads);
  std::vector<std::optional<Failure>> failures(count);
  std::atomic<Index> next = 0, end = system.batch;  // samples take unequal numbers of cycles, so threads fetch them
  parallel(count, [&](Worker worker) {
    try {
      Arena arena(workspace + worker.index * bytes_per_solver<T>(plan));
      Solver<T> solver(plan, arena, count == 1 ? threads : 1);
      for (Index i; (i = next++) < end;) {
        Sources<T> own = source;
        for (auto& component : own) component.samples = {component.samples[i]};
        auto failure = solver.correct(system.sample(i), u[i], own, goal, out + i * system.size(), [&] {
          if (worker.index == 0) poll();
          return i < end;
        });
        if (!failure) continue;
        failure->sample = i, failures[worker.index] = failure;
        for (Index seen = end; i < seen && !end.compare_exchange_weak(seen, i);) continue;
      }
    } catch (...) {
      end = 0;
      throw;
    }
  });
  return std::ranges::min(failures, {}, [&](auto& failure) { return failure ? failure->sample : system.batch; });
}

#define PICP_INSTANTIATE(T)                                                                                          \
  template Index workspace_bytes<T>(const Plan&, Index, int);                                                        \
  template std::optional<Failure> correct(const Plan&, const System<T>&, Samples<T>, const Sources<T>&, const Goal&, \
                                          T*, std::byte*, const std::function<void()>&, int);
PICP_INSTANTIATE(float)
PICP_INSTANTIATE(double)

}  // namespace picp::multigrid
