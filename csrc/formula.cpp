#include "interpreter.h"

namespace picp::formula {

// Each tile goes through all its snapshots in turn. So a field that is constant in time is read once, and the
// trapezoidal rule takes each snapshot's rate once, for the steps on both of its sides.
void evaluate(const Program& program, const std::vector<Source>& inputs, const std::optional<Trapezoid>& trapezoid,
              Index samples, Index snapshots, float* out, int threads) {
  const Tiling tiling(program, samples);
  const int outputs = int(program.outputs.size()), earlier = trapezoid.has_value();
  const Index points = program.points();
  const Point strides{snapshots * outputs * points, program.grid[2] * program.grid[3], program.grid[3], 1};
  threads = threads_for(threads, 0.25 * work_of(program) * samples * snapshots * points);

  parallel(int(std::min<Index>(threads, tiling.count())), [&](Worker worker) {
    const Interpreter interpreter(program, tiling, earlier * outputs);
    for (auto [index, last] = worker.share(tiling.count()); index < last; ++index) {
      const Tile tile = tiling[index];
      for (Index snapshot = -earlier; snapshot < snapshots; ++snapshot) {
        for (int i = 0; i < int(inputs.size()); ++i) {
          if (i < program.variables) {
            interpreter.read(i, snapshot < 0 ? trapezoid->initial[i] : inputs[i], std::max<Index>(snapshot, 0), tile);
          } else if (snapshot == -earlier || inputs[i].snapshot_stride) {
            interpreter.read(i, inputs[i], snapshot + earlier, tile);
          }
        }
        interpreter.run(tile);

        for (int i = 0; i < outputs; ++i) {
          const float* const value = interpreter.output(i);
          float* const to = out + (std::max<Index>(snapshot, 0) * outputs + i) * points;
          if (!trapezoid) {
            interpreter.for_each_vector_of(tile, strides, [=](Index here, Index there, int count) PICP_INLINE_LAMBDA {
              store(to + there, load(value + here), count);
            });
            continue;
          }
          const float *const state = interpreter.buffer(i), frequency = 1 / trapezoid->time_step;
          float* const carried = interpreter.buffer(program.buffers + i);  // the share of the step's start
          interpreter.for_each_vector_of(tile, strides, [=](Index here, Index there, int count) PICP_INLINE_LAMBDA {
            const Floats rate = 0.5f * load(value + here), change = frequency * load(state + here);
            if (snapshot >= 0) store(to + there, load(carried + here) + (rate - change), count);
            store(carried + here, rate + change, count);
          });
        }
      }
    }
  });
}

}  // namespace picp::formula
