// Points to modes. Leading axes go first: loads stay contiguous, and each step shrinks the next.
#include "butterfly.h"

namespace picp {
namespace {

constexpr Index panel_columns = 256;
constexpr Index lines_per_product = 48;  // of a 1D field, where one plane is only one row

// (size, columns) to (rows, columns). Cosines are even and sines odd, so folding point n onto
// size - n halves both products.
void reduce_axis(const LeadingAxis& axis, Rows<const float> in, Index columns, Rows<float> out) {
  static thread_local Scratch<float> scratch;
  const Index pitch = scratch_pitch(std::min(columns, panel_columns));
  const Index evens = axis.size / 2 + 1, odds = (axis.size - 1) / 2;
  const Rows<float> even{scratch.reserve(axis.size * pitch), pitch}, odd = even.from(evens, 0);
  const Strided cos{axis.table, axis.size, 1}, sin{axis.table + (axis.highest + 1) * axis.size + 1, axis.size, 1};

  for (Index start = 0; start < columns; start += panel_columns) {
    const Index width = std::min(panel_columns, columns - start);
    for (Index n = 0; n < evens; ++n) {
      const float* point = in[n] + start;
      float* sums = even[n];
      if (n == 0 || n > odds) {  // its own mirror image
        for_each_vector(width,
                        [&](Index at, int count) PICP_INLINE_LAMBDA { store(sums + at, load(point + at, count)); });
        continue;
      }
      const float* mirror = in[axis.size - n] + start;
      float* differences = odd[n - 1];
      for_each_vector(width, [&](Index at, int count) PICP_INLINE_LAMBDA {
        const Floats a = load(point + at, count), b = load(mirror + at, count);
        store(sums + at, a + b);
        store(differences + at, a - b);
      });
    }
    matmul(axis.highest + 1, width, evens, cos, even, out.from(0, start));
    matmul(axis.highest, width, odds, sin, odd, out.from(axis.highest + 1, start));
  }
}

void analyze_plane(const Basis& basis, const float* x, float* spectrum) {
  static thread_local Scratch<float> outer_scratch, inner_scratch, last_scratch;
  const auto& [outer, inner, size, columns, table] = basis;

  Rows<const float> slices{x, 0};
  if (!outer.trivial()) {
    const Index slice = inner.size * size, pitch = scratch_pitch(slice);
    const Rows<float> reduced{outer_scratch.reserve(outer.rows() * pitch), pitch};
    reduce_axis(outer, {x, slice}, slice, reduced);
    slices = reduced;
  }

  const Index rows = outer.rows() * inner.rows(), line_pitch = scratch_pitch(size),
              sum_pitch = round_up(columns, lanes);
  const Rows<float> lines{inner_scratch.reserve(inner.rows() * line_pitch), line_pitch};
  const Rows<float> sums{last_scratch.reserve(rows * sum_pitch), sum_pitch};
  for (Index row = 0; row < outer.rows(); ++row) {
    reduce_axis(inner, {slices[row], size}, size, lines);
    matmul(inner.rows(), sum_pitch, size, {lines.data, line_pitch, 1}, table, sums.from(row * inner.rows(), 0));
  }

  for (Index j = 0; j <= outer.highest; ++j)
    for (Index k = 0; k <= inner.highest; ++k)
      butterfly<to_modes>({sums, inner.rows(), sum_rows(outer, j), sum_rows(inner, k)},
                          {{spectrum, columns}, inner.modes, mode_rows(outer, j), mode_rows(inner, k)}, columns);
}

}  // namespace

void analyze(const Basis& basis, Index planes, const float* x, const float* gate, float* gated, float* spectrum,
             int threads) {
  const Index points = basis.points(), group = basis.one_dimensional() ? lines_per_product : 1;
  parallel(threads_for(threads, double(planes) * points * basis.columns), [&](Worker worker) {
    [[maybe_unused]] const FlushDenormals flush;
    const auto [first, last] = worker.share(planes);
    for (Index plane = first; plane < last; plane += group) {
      const Index count = std::min(group, last - plane), start = plane * points;
      if (gate)
        for_each_vector(count * points, [&](Index at, int active) PICP_INLINE_LAMBDA {
          store(gated + start + at, load(x + start + at, active) * load(gate + start + at, active), active);
        });
      const float* in = (gate ? gated : x) + start;
      float* out = spectrum + plane * basis.spectrum_floats();
      if (basis.one_dimensional())
        matmul(count, basis.columns, points, {in, points, 1}, basis.last, {out, basis.columns});
      else
        analyze_plane(basis, in, out);
    }
  });
}

}  // namespace picp
