// Integrates a program in time, one sample after another, so that a sample's states stay in cache.
#include <atomic>
#include <cfloat>
#include <cmath>

#include "interpreter.h"

namespace picp::formula {
namespace {

constexpr Index chunk = 4096;  // sums are formed by chunks, so that no thread count changes their rounding

// Three sums and a maximum.
struct Totals {
  double a = 0, b = 0, c = 0;
  float largest = 0;
};

struct VectorTotals {
  Floats a{}, b{}, c{}, largest{};
};

class Marcher {
 public:
  Marcher(const Program& program, const March& job, float* workspace, int threads)
      : program_(program),
        job_(job),
        policy_(job.policy),
        tiling_(program, 1),
        strides_{0, program.grid[2] * program.grid[3], program.grid[3], 1},
        points_(program.points()),
        size_(program.variables * points_),
        threads_(int(std::min<Index>(threads, tiling_.count()))),
        partial_(ceil_div(points_, chunk)),
        sizes_(program.variables),
        new_sizes_(program.variables),
        errors_(program.variables) {
    for (float** state : {&state_, &rate_, &probe_, &new_state_, &new_rate_, &second_, &third_, &fourth_})
      *state = workspace, workspace += size_;
    if (threads_ == 1) interpreter_.emplace(program, tiling_, strides_);
  }

  // False if the sample needs implicit steps.
  bool march(Index sample) {
    sample_ = sample, wanted_ = policy_.time_step, gain_ = radius_ = 0, damped_ = growing_ = fields_are_read_ = false;
    iterations_ = int(policy_.first_iterations);
    std::copy_n(job_.probe, size_, probe_);
    for (Index snapshot = 0; snapshot < job_.snapshots; ++snapshot) {
      const float start = float(snapshot) * policy_.time_step;
      if (snapshot == 0 || job_.restarts) {
        std::copy_n(job_.starts + (job_.restarts ? sample * job_.snapshots + snapshot : sample) * size_, size_, state_);
        evaluate(state_, start, rate_);
        measure([](Index, int) { return Floats{}; }, state_, sizes_);
      }
      const Outcome outcome = advance(start);
      if (outcome == Outcome::too_stiff) return false;
      if (outcome == Outcome::failed) std::fill_n(state_, size_, sizes_[0] = NAN), wanted_ = policy_.time_step;
      std::copy_n(state_, size_, job_.out + (sample * job_.snapshots + snapshot) * size_);
    }
    return true;
  }

 private:
  enum class Outcome { done, failed, too_stiff };

  Outcome advance(float start) {
    if (!std::isfinite(std::accumulate(sizes_.begin(), sizes_.end(), 0.f))) return Outcome::failed;
    const float span = policy_.time_step;
    first_sizes_ = sizes_;
    float left = span;
    bool due = true;
    for (int attempt = 1; attempt <= policy_.most_attempts && wanted_ > 1e-7f * span; ++attempt) {
      const float time = start + (span - left);
      if (due) follow_spectrum(time);
      const float stiffness = radius_ * span;
      if (stiffness > (damped_ ? policy_.damped_stiffness : policy_.undamped_stiffness))
        return growing_ ? Outcome::failed : Outcome::too_stiff;
      const bool stabilised = damped_ && stiffness > policy_.mild_stiffness;
      const float longest = (stabilised ? policy_.chebyshev_reach : policy_.runge_kutta_reach) / radius_;
      const float count = std::max(std::ceil(left / std::min(wanted_, longest) - 1e-3f), 1.f), step = left / count;
      stabilised ? chebyshev(time, step) : runge_kutta(time, step);

      float error = 0;
      for (int v = 0; v < program_.variables; ++v) {
        const float share = errors_[v] / (policy_.tolerance * std::max(new_sizes_[v], first_sizes_[v]) + FLT_MIN);
        error = std::isnan(share) ? INFINITY : std::max(error, share);
      }
      wanted_ = step * std::clamp(0.9f / (stabilised ? std::cbrt(error) : std::sqrt(std::sqrt(error))), 0.2f, 5.f);
      due = error > 1 || attempt % int(policy_.steps_per_iteration) == 0;
      if (error > 1) continue;
      std::swap(state_, new_state_), std::swap(rate_, new_rate_), std::swap(sizes_, new_sizes_);
      if (count == 1) return Outcome::done;
      left -= step;
    }
    return Outcome::failed;
  }

  void runge_kutta(float time, float h) {
    const float *y = state_, *k1 = rate_, *k2 = second_, *k3 = third_, *k4 = fourth_, *k5 = new_rate_;
    assign(new_state_, [=](Index i, int n) { return load(y + i, n) + h / 3 * load(k1 + i, n); });
    evaluate(new_state_, time + h / 3, second_);
    assign(new_state_,
           [=](Index i, int n) { return load(y + i, n) + h * (load(k2 + i, n) - 1 / 3.f * load(k1 + i, n)); });
    evaluate(new_state_, time + h * (2 / 3.f), third_);
    assign(new_state_,
           [=](Index i, int n) { return load(y + i, n) + h * (load(k1 + i, n) - load(k2 + i, n) + load(k3 + i, n)); });
    evaluate(new_state_, time + h, fourth_);
    assign(new_state_, [=](Index i, int n) {
      return load(y + i, n) + h / 8 * (load(k1 + i, n) + load(k4 + i, n) + 3.f * (load(k2 + i, n) + load(k3 + i, n)));
    });
    evaluate(new_state_, time + h, new_rate_);
    const auto error = [=](Index i, int n) {
      const Floats middle = load(k3 + i, n) + load(k4 + i, n) - load(k2 + i, n);
      return h / 24 * (load(k1 + i, n) + 3.f * middle - 4.f * load(k5 + i, n));
    };
    measure(error, new_state_, new_sizes_);
  }

  void chebyshev(float time, float h) {
    const Index stages = std::clamp(Index(std::ceil(std::sqrt(1 + 1.54f * h * radius_))), Index{2}, job_.most_stages);
    const float *y = state_, *rate = rate_, *slope = new_rate_;
    float *change = second_, *earlier = third_, *stage_state = new_state_;
    std::fill_n(change, size_, 0.f), std::fill_n(earlier, size_, 0.f);
    for (Index stage = 0; stage < stages; ++stage, std::swap(change, earlier)) {
      const double* weights = job_.chebyshev + (stages * job_.most_stages + stage) * 5;
      const float last = weights[0], before = weights[1], of_slope = h * weights[2], of_rate = h * weights[3];
      if (stage) evaluate(stage_state, time + h * float(weights[4]), new_rate_);
      assign(earlier, [=, slope = stage ? slope : rate](Index i, int n) {
        const Floats next = last * load(change + i, n) + before * load(earlier + i, n) +
                            (of_slope * load(slope + i, n) + of_rate * load(rate + i, n));
        store(stage_state + i, load(y + i, n) + next, n);
        return next;
      });
    }
    evaluate(new_state_, time + h, new_rate_);
    const auto error = [=](Index i, int n) {
      return 0.4f * h * (load(rate + i, n) + load(slope + i, n)) - 0.8f * load(change + i, n);
    };
    measure(error, new_state_, new_sizes_);
  }

  // Power iterations on the Jacobian, by difference quotients.
  void follow_spectrum(float time) {
    const auto nudge = [&](int v) { return policy_.nudge * (sizes_[v] > 0 ? sizes_[v] : 1); };
    const float *y = state_, *rate = rate_, *probe = probe_;
    float *nudged = new_state_, *image = new_rate_;
    for (; iterations_ > 0; --iterations_) {
      for (int v = 0; v < program_.variables; ++v)
        over(v, [=, size = nudge(v)](Index i, int n) {
          store(nudged + i, load(y + i, n) + size * load(probe + i, n), n);
        });
      evaluate(nudged, time, image);
      Totals all;
      for (int v = 0; v < program_.variables; ++v)
        add(all, total(v, [=, scale = 1 / nudge(v)](Index i, int n, VectorTotals& sums) {
              const Floats before = load(probe + i, n), after = scale * (load(image + i, n) - load(rate + i, n));
              store(image + i, after, n);
              sums.a += after * after, sums.b += after * before, sums.c += before * before;
              sums.largest = max(sums.largest, abs(after));
            }));
      const float gain = float(std::sqrt(all.a / all.c));
      if (!(gain > 0 && gain < INFINITY)) continue;
      radius_ = policy_.margin * std::sqrt(gain * (gain_ > 0 ? gain_ : gain));
      gain_ = gain, damped_ = all.b < -0.9 * gain * all.c, growing_ = all.b > 0.9 * gain * all.c;
      assign(probe_, [=, scale = 1 / all.largest](Index i, int n) { return scale * load(image + i, n); });
    }
    iterations_ = 1;
  }

  // Each variable's root-mean-square error, and its size in the state: see `sizes` in physics/nonlinear/operator.py.
  template <class Error>
  void measure(Error error, const float* state, std::vector<float>& sizes) {
    float largest = 0;
    for (int v = 0; v < program_.variables; ++v) {
      const Totals sums = total(v, [=](Index i, int n, VectorTotals& sums) {
        const Floats e = error(i, n), y = load(state + i, n);
        sums.a += e * e, sums.b += y, sums.c += y * y;
      });
      const double mean = sums.b / points_;
      errors_[v] = std::sqrt(float(sums.a / points_)),
      sizes[v] = std::sqrt(float(sums.c / points_ - 0.999 * mean * mean));
      largest = std::max(largest, sizes[v]);
    }
    for (float& size : sizes) size = std::max(size, 1e-3f * largest);
  }

  void evaluate(const float* state, float time, float* rate) {
    const auto tiles = [&](Interpreter& interpreter, Index first, Index last) {
      for (Index index = first; index < last; ++index) {
        Tile tile = tiling_.count() > 1 ? tiling_[index] : Tile{{}, program_.grid};
        tile.first[0] = sample_;
        int input = 0;
        for (; input < program_.variables; ++input)
          interpreter.read(input, {state + input * points_, strides_}, 0, tile);
        if (job_.has_time) interpreter.read(input++, {&time}, 0, tile);
        if (!fields_are_read_)
          for (const Source& field : job_.fields) interpreter.read(input++, field, 0, tile);
        interpreter.run(tile, [&](int v) {
          return [to = rate + v * points_](Floats values, Index, Index there, int n) { store(to + there, values, n); };
        });
      }
    };
    if (interpreter_) {
      tiles(*interpreter_, 0, tiling_.count());
      fields_are_read_ = tiling_.count() == 1;
    } else {
      parallel(threads_, [&](Worker worker) {
        const auto [first, last] = worker.share(tiling_.count());
        Interpreter interpreter(program_, tiling_, strides_);
        tiles(interpreter, first, last);
      });
    }
  }

  // Calls body(first, last) for consecutive parts of `count` items.
  template <class Body>
  PICP_INLINE void in_parts(Index count, const Body& body) const {
    if (threads_ == 1) return body(0, count);
    parallel(threads_, [&](Worker worker) {
      [[maybe_unused]] const FlushDenormals flush;
      body(worker.share(count).first, worker.share(count).second);
    });
  }

  // Calls body(place, lanes) for each vector of so many variables, from the `first` on.
  template <class Body>
  void over(int first, Body body, int variables = 1) const {
    const Index offset = first * points_, length = variables * points_;
    in_parts(ceil_div(length, lanes), [&](Index begin, Index end) {
      const Body local = body;  // which no store can alias
      const Index start = offset + begin * lanes;
      for_each_vector(std::min(end * lanes, length) - begin * lanes, [&](Index i, int n) { local(start + i, n); });
    });
  }

  template <class Value>
  void assign(float* to, Value value) const {
    over(0, [=](Index i, int n) { store(to + i, value(i, n), n); }, program_.variables);
  }

  // What body(place, lanes, totals) adds up over one variable.
  template <class Body>
  Totals total(int variable, Body body) {
    in_parts(Index(partial_.size()), [&](Index begin, Index end) {
      const Body local = body;
      for (Index part = begin; part < end; ++part) {
        VectorTotals sums;
        const Index start = variable * points_ + part * chunk;
        for_each_vector(std::min(chunk, points_ - part * chunk), [&](Index i, int n) { local(start + i, n, sums); });
        partial_[part] = {sum(sums.a), sum(sums.b), sum(sums.c)};
        for (int lane = 0; lane < lanes; ++lane)
          partial_[part].largest = std::max(partial_[part].largest, sums.largest[lane]);
      }
    });
    Totals all;
    for (const Totals& part : partial_) add(all, part);
    return all;
  }

  static void add(Totals& to, const Totals& more) {
    to = {to.a + more.a, to.b + more.b, to.c + more.c, std::max(to.largest, more.largest)};
  }

  const Program& program_;
  const March& job_;
  const Policy policy_;
  const Tiling tiling_;
  const Point strides_;        // of a state, which lies in the same place for every sample
  const Index points_, size_;  // of a variable and of a state
  const int threads_;
  std::optional<Interpreter> interpreter_;  // if there is one thread
  std::vector<Totals> partial_;

  float *state_, *rate_, *probe_, *new_state_, *new_rate_, *second_, *third_, *fourth_;
  std::vector<float> sizes_, new_sizes_, first_sizes_, errors_;  // by variable
  Index sample_ = 0;
  float wanted_ = 0, gain_ = 0, radius_ = 0;
  int iterations_ = 0;
  bool damped_ = false, growing_ = false, fields_are_read_ = false;
};

}  // namespace

std::vector<Index> march(const Program& program, const March& job, int threads) {
  std::vector<char> done(job.samples);
  std::atomic<Index> next = 0;  // samples differ in cost, and no result depends on which thread takes one
  const auto work = [&](int workspace, int own_threads) {
    float* const states = job.workspaces + workspace * March::states * program.variables * program.points();
    Marcher marcher(program, job, states, own_threads);
    for (Index sample; (sample = next++) < job.samples;) done[sample] = marcher.march(sample);
  };
  if (job.workspace_count == 1) {
    work(0, threads_for(threads, 0.25 * work_of(program) * program.points()));
  } else {
    parallel(job.workspace_count, [&](Worker worker) { work(worker.index, 1); });
  }
  std::vector<Index> too_stiff;
  for (Index sample = 0; sample < job.samples; ++sample)
    if (!done[sample]) too_stiff.push_back(sample);
  return too_stiff;
}

}  // namespace picp::formula
