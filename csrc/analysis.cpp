// Points to modes. Leading axes go first: loads stay contiguous, and each step shrinks the next.
#include "butterfly.h"

namespace picp {
namespace {

constexpr Index panel_columns = 256;
constexpr Index most_fetched = 250 * 256;  // floats; more, beside the folded panel, overflow the cache
constexpr Index strip_columns = 64;        // the least that a thread takes of a row: one register tile
constexpr Index lines_per_product = 48;    // of a 1D field, where one plane is only one row
constexpr Index smallest_part = 1 << 12;   // of a plane, in points, that is worth a thread

// Two ways to run a step that has `items` items in each of `planes` planes, as body(plane, first, last).
struct Alone {
  void operator()(Index planes, Index items, auto&& body) const {
    for (Index plane = 0; plane < planes; ++plane) body(plane, 0, items);
  }
};
struct Together {
  int threads;

  void operator()(Index planes, Index items, auto&& body) const {
    parallel(threads, [&](Worker worker) {
      [[maybe_unused]] const FlushDenormals flush;
      const auto [first, last] = worker.share(planes * items);
      for (Index plane = first / items; first < last && plane * items < last; ++plane)
        body(plane, std::max<Index>(first - plane * items, 0), std::min(last - plane * items, items));
    });
  }
};

// Multiplies the values [first, last) by their gate, if there is one.
void open_gate(Gated x, Index first, Index last) {
  if (!x.gate) return;
  for_each_vector(last - first, [=](Index offset, int count) PICP_INLINE_LAMBDA {
    const Index at = first + offset;
    store(x.product + at, load(x.values + at, count) * load(x.gate + at, count), count);
  });
}

// (size, columns) to (rows, columns), for up to a panel of columns. Cosines are even and sines odd, so
// folding point n onto size - n halves both products.
void reduce_panel(const LeadingAxis& axis, Rows<const float> in, Index columns, Rows<float> out, Lookahead* ahead) {
  static thread_local Scratch<float> scratch;
  const Index pitch = scratch_pitch(columns), evens = axis.size / 2 + 1, odds = (axis.size - 1) / 2;
  const Rows<float> even{scratch.reserve(axis.size * pitch), pitch}, odd = even.from(evens, 0);
  const Strided cos{axis.table, axis.size, 1}, sin{axis.table + (axis.highest + 1) * axis.size + 1, axis.size, 1};

  for (Index n = 0; n < evens; ++n) {
    const float* point = in[n];
    float* sums = even[n];
    if (n == 0 || n > odds) {  // its own mirror image
      for_each_vector(columns,
                      [&](Index at, int count) PICP_INLINE_LAMBDA { store(sums + at, load(point + at, count)); });
      continue;
    }
    const float* mirror = in[axis.size - n];
    float* differences = odd[n - 1];
    for_each_vector(columns, [&](Index at, int count) PICP_INLINE_LAMBDA {
      const Floats a = load(point + at, count), b = load(mirror + at, count);
      store(sums + at, a + b);
      store(differences + at, a - b);
    });
  }
  matmul(axis.highest + 1, columns, evens, cos, even, out, ahead);
  matmul(axis.highest, columns, odds, sin, odd, out.from(axis.highest + 1, 0), ahead);
}

// The same for the columns [from, to) of whole rows. If `fetching`, the input comes from memory, and what
// follows a panel, in these rows or in the next plane, is fetched meanwhile.
void reduce_axis(const LeadingAxis& axis, Rows<const float> in, Index from, Index to, Rows<float> out, bool fetching) {
  for (Index start = from; start < to; start += panel_columns) {
    const Index width = std::min(panel_columns, to - start), next = (start + width) % in.pitch;
    Lookahead ahead(axis.rows() * width * (axis.size / 2 + 1));
    const bool fetches = fetching && axis.size * width <= most_fetched;
    if (fetches)
      ahead.add(next ? in[0] + next : in[axis.size], in.pitch, axis.size, std::min(panel_columns, in.pitch - next));
    reduce_panel(axis, in.from(0, start), width, out.from(0, start), fetches ? &ahead : nullptr);
  }
}

// Planes [start, start + planes) of a grid with a leading axis.
void analyze_planes(const Basis& basis, Index start, Index planes, Gated x, float* spectrum, auto run) {
  static thread_local Scratch<float> slices_scratch, sums_scratch;
  const LeadingAxis &outer = basis.outer, &inner = basis.inner, &first = outer.trivial() ? inner : outer;
  const Index points = basis.points(), slice = points / first.size, rows = outer.rows() * inner.rows();
  const Index slice_pitch = scratch_pitch(slice), sum_pitch = round_up(basis.columns, lanes);
  const Rows<float> slices{slices_scratch.reserve(planes * first.rows() * slice_pitch), slice_pitch};
  const Rows<float> sums{sums_scratch.reserve(planes * rows * sum_pitch), sum_pitch};

  if (x.gate)
    run(1, planes * points,
        [&](Index, Index from, Index to) { open_gate(x, start * points + from, start * points + to); });
  run(planes, ceil_div(slice, strip_columns), [&](Index plane, Index from, Index to) {
    reduce_axis(first, {x.result() + (start + plane) * points, slice}, from * strip_columns,
                std::min(to * strip_columns, slice), slices.from(plane * first.rows(), 0), !x.gate);
  });
  run(1, planes * first.rows(), [&](Index, Index from, Index to) {
    if (outer.trivial())
      return matmul(to - from, sum_pitch, slice, {slices[from], slice_pitch, 1}, basis.last, sums.from(from, 0));
    static thread_local Scratch<float> scratch;
    const Index pitch = scratch_pitch(basis.size);
    const Rows<float> lines{scratch.reserve(inner.rows() * pitch), pitch};
    for (Index row = from; row < to; ++row) {
      reduce_axis(inner, {slices[row], basis.size}, 0, basis.size, lines, false);
      matmul(inner.rows(), sum_pitch, basis.size, {lines.data, pitch, 1}, basis.last, sums.from(row * inner.rows(), 0));
    }
  });
  run(planes, outer.highest + 1, [&](Index plane, Index from, Index to) {
    const Rows<float> modes{spectrum + (start + plane) * basis.spectrum_floats(), basis.columns};
    for (Index j = from; j < to; ++j)
      for (Index k = 0; k <= inner.highest; ++k)
        butterfly<to_modes>({sums.from(plane * rows, 0), inner.rows(), sum_rows(outer, j), sum_rows(inner, k)},
                            {modes, inner.modes, mode_rows(outer, j), mode_rows(inner, k)}, basis.columns);
  });
}

void analyze_lines(const Basis& basis, Index lines, Gated x, float* spectrum, Together run) {
  const Index size = basis.size, columns = basis.columns;
  if (x.gate) run(1, lines * size, [&](Index, Index from, Index to) { open_gate(x, from, to); });
  run(ceil_div(columns, strip_columns), lines, [&](Index strip, Index from, Index to) {
    const Index column = strip * strip_columns;
    for (Index line = from; line < to; line += lines_per_product)
      matmul(std::min(lines_per_product, to - line), std::min(strip_columns, columns - column), size,
             {x.result() + line * size, size, 1}, basis.last.from(0, column),
             {spectrum + line * columns + column, columns});
  });
}

}  // namespace

void analyze(const Basis& basis, Index planes, Gated x, float* spectrum, int threads) {
  threads = threads_for(threads, double(planes) * basis.points() * basis.columns);
  if (basis.one_dimensional()) return analyze_lines(basis, planes, x, spectrum, Together{threads});

  // A thread keeps a whole plane in its own cache. The planes that do not go round are split among all.
  const Index left = planes % threads, parts = std::min<Index>(left * basis.points() / smallest_part, threads);
  const Index whole = parts > left ? planes - left : planes;
  if (whole > 0)
    Together{threads}(1, whole, [&](Index, Index first, Index last) {
      for (Index plane = first; plane < last; ++plane) analyze_planes(basis, plane, 1, x, spectrum, Alone{});
    });
  if (whole < planes) analyze_planes(basis, whole, left, x, spectrum, Together{int(parts)});
}

void compress(const Basis& shapes, Index lines, Index points, Gated x, float* moments, int threads) {
  const Index length = shapes.size, rank = shapes.columns, blocks = ceil_div(points, length);
  const Together run{threads_for(threads, double(lines) * points * rank)};
  run(lines, blocks, [&](Index line, Index from, Index to) {
    for (Index block = from; block < to; block += lines_per_product) {
      const Index start = line * points + block * length;
      const Index count = std::min(std::min(lines_per_product, to - block) * length, points - block * length);
      const Rows<float> out{moments + (line * blocks + block) * rank, rank};
      const Index full = count / length, rest = count % length;
      open_gate(x, start, start + count);
      matmul(full, rank, length, {x.result() + start, length, 1}, shapes.last, out);
      if (rest) matmul(1, rank, rest, {x.result() + start + full * length, 0, 1}, shapes.last, out.from(full, 0));
    }
  });
}

}  // namespace picp
