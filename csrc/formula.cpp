#include "interpreter.h"

namespace picp::formula {
namespace {

constexpr Index write_ahead = 512;  // floats

// An integer, since the address may lie outside of any array.
PICP_INLINE void prefetch(std::uintptr_t start, Index place) {
  __builtin_prefetch(reinterpret_cast<const void*>(start + sizeof(float) * place), 0, 2);
}

}  // namespace

// Each tile goes through all its snapshots in turn. So a field that is constant in time is read once, and the
// trapezoidal rule takes each snapshot's rate once, for the steps on both of its sides.
void evaluate(const Program& program, const std::vector<Source>& inputs, const std::optional<Trapezoid>& trapezoid,
              Index samples, Index snapshots, float* out, int threads) {
  const Tiling tiling(program, samples);
  const int outputs = program.outputs, earlier = trapezoid.has_value();
  const Index points = program.points();
  const Point strides{snapshots * outputs * points, program.grid[2] * program.grid[3], program.grid[3], 1};
  threads = threads_for(threads, 0.25 * work_of(program) * samples * snapshots * points);

  parallel(int(std::min<Index>(threads, tiling.count())), [&](Worker worker) {
    Interpreter interpreter(program, tiling, strides, earlier * outputs);
    for (auto [index, last] = worker.share(tiling.count()); index < last; ++index) {
      const Tile tile = tiling[index], next = tiling[std::min(index + 1, last - 1)];
      for (Index snapshot = -earlier; snapshot < snapshots; ++snapshot) {
        for (int i = 0; i < int(inputs.size()); ++i) {
          if (i < program.variables) {
            interpreter.read(i, snapshot < 0 ? trapezoid->initial[i] : inputs[i], std::max<Index>(snapshot, 0), tile);
          } else if (snapshot == -earlier || inputs[i].snapshot_stride) {
            interpreter.read(i, inputs[i], snapshot + earlier, tile);
          }
        }

        // While a tile is worked on, what is read next comes from memory, if it is laid out as the result is.
        const bool stays = snapshot + 1 < snapshots;
        const auto ahead = [&](int output) {
          const Source& source = inputs[std::min(output, int(inputs.size()) - 1)];
          const Index start = stays ? dot(tile.first, source.strides) + (snapshot + 1) * source.snapshot_stride
                                    : dot(next.first, source.strides);
          return std::uintptr_t(source.data) + sizeof(float) * (start - dot(tile.first, strides));
        };
        float* const results = out + std::max<Index>(snapshot, 0) * outputs * points;
        if (!trapezoid) {
          interpreter.run(tile, [&](int i) {
            return [to = results + i * points, ahead = ahead(i)](Floats value, Index, Index there, int count)
                       PICP_INLINE_LAMBDA {
                         prefetch(ahead, there), prefetch(std::uintptr_t(to), there + write_ahead);
                         store(to + there, value, count);
                       };
          });
          continue;
        }
        interpreter.run(tile, [&](int i) {
          const float *const state = interpreter.buffer(i), frequency = 1 / trapezoid->time_step;
          float* const carried = interpreter.buffer(program.buffers + i);  // the share of the step's start
          return [=, to = results + i * points, ahead = ahead(i)](Floats rate, Index here, Index there, int count)
                     PICP_INLINE_LAMBDA {
                       prefetch(ahead, there), prefetch(std::uintptr_t(to), there + write_ahead);
                       const Floats change = frequency * load(state + here);
                       if (snapshot >= 0) store(to + there, load(carried + here) + (0.5f * rate - change), count);
                       store(carried + here, 0.5f * rate + change);
                     };
        });
      }
    }
  });
}

}  // namespace picp::formula
