// Points to modes. Each axis is folded about its middle, which halves its product. A slice, the last two axes,
// goes first: it is contiguous in memory, and each step shrinks the next.
#include "butterfly.h"
#include "lookahead.h"
#include "parallel.h"

namespace picp {
namespace {

constexpr Index strip_columns = 64;       // of a leading axis: one register tile
constexpr Index shortest_quartered = 48;  // a shorter axis has products too small to split in four
constexpr Index most_fetched = 80'000;    // floats; more would push the present slice out of the cache
constexpr Index lines_per_product = 40, pairs_per_product = 128;
constexpr Index smallest_part = 1 << 12;  // of a plane, in points, that is worth a thread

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

void fetch(Lookahead& ahead, Gated x, Index start, Index length) {
  for (const float* field : {x.values, x.gate, static_cast<const float*>(x.product)})
    if (field) ahead.add(field + start, 0, 1, length);
}

// (size, columns) to (rows, columns). Cosines are even about the middle and sines odd, so a row of the table needs
// only the sums or the differences of mirror images. About the quarters the frequency's parity decides likewise.
template <int Folds>
void reduce_strip(const LeadingAxis& axis, Rows<const float> in, Index columns, Rows<float> out, Lookahead* ahead) {
  static thread_local Scratch<float> scratch;
  const Index size = axis.size, depth = ceil_div(size, Folds), pitch = round_up(columns, lanes);
  const Rows<float> folded{scratch.reserve(Folds * depth * pitch), pitch};
  for (Index n = 0; n < depth; ++n)
    for_each_vector(columns, [&](Index at, int count) PICP_INLINE_LAMBDA {
      const auto point = [&](Index index) PICP_INLINE_LAMBDA { return load(in[index] + at, count); };
      const Floats even = point(n) + point(size - 1 - n), odd = point(n) - point(size - 1 - n);
      Floats parts[4] = {even, odd};
      if constexpr (Folds == 4) {
        const Floats a = point(size / 2 + n), b = point(size / 2 - 1 - n);
        parts[0] = even + (a + b), parts[1] = odd - (a - b), parts[2] = even - (a + b), parts[3] = odd + (a - b);
      }
      unroll<Folds>([&](int part) PICP_INLINE_LAMBDA { store(folded[part * depth + n] + at, parts[part]); });
    });
  for (Index part = 0; part < std::min<Index>(Folds, axis.rows()); ++part)
    matmul(ceil_div(axis.rows() - part, Folds), pitch, depth, {axis.table[part], Folds * axis.table.pitch, 1},
           folded.from(part * depth, 0), {out[part], Folds * out.pitch}, ahead);
}

int folds_of(const LeadingAxis& axis) { return axis.size % 4 == 0 && axis.size >= shortest_quartered ? 4 : 2; }

// The same for the strips [from, to) of rows that are `columns` long. The rows of `out` end in whole vectors.
void reduce_axis(const LeadingAxis& axis, Rows<const float> in, Index columns, Index from, Index to, Rows<float> out,
                 Lookahead* ahead) {
  const Index end = std::min(to * strip_columns, columns);
  for (Index start = from * strip_columns, width; start < end; start += width) {
    width = end - start > strip_columns * 3 / 2 ? strip_columns : end - start;
    Lookahead next_strip(axis.rows() * width * axis.size / folds_of(axis));
    if (!ahead) next_strip.add(in[0] + start + width, in.pitch, axis.size, std::min(width, end - start - width));
    (folds_of(axis) == 4 ? reduce_strip<4> : reduce_strip<2>)(axis, in.from(0, start), width, out.from(0, start),
                                                              ahead ? ahead : &next_strip);
  }
}

// The sum and the difference of a line's points [first, first + count) and their mirror images, in turn.
PICP_INLINE void fold_line(const float* line, Index size, Index first, Index count, float* pairs) {
  if (count < lanes) {
    for (Index n = first; n < first + count; ++n)
      *pairs++ = line[n] + line[size - 1 - n], *pairs++ = line[n] - line[size - 1 - n];
    return;
  }
  for (Index done = 0; done < count; done += lanes) {
    const Index at = std::min(done, count - lanes);
    const Floats front = load(line + first + at), back = reversed(load(line + size - lanes - first - at));
    const Floats even = front + back, odd = front - back;
    store(pairs + 2 * at, shuffle<[](int i) { return i / 2 + i % 2 * lanes; }>(even, odd));
    store(pairs + 2 * at + lanes, shuffle<[](int i) { return lanes / 2 + i / 2 + i % 2 * lanes; }>(even, odd));
  }
}

// The last axis: (lines, size) to (lines, columns).
void reduce_lines(const Basis& basis, Index lines, Rows<const float> in, Rows<float> out, Lookahead* ahead) {
  static thread_local Scratch<float> scratch;
  const Index half = ceil_div(basis.size, 2), piece = even_piece(half, pairs_per_product);
  const Rows<float> pairs{scratch.reserve(lines_per_product * scratch_pitch(2 * piece)), scratch_pitch(2 * piece)};
  for (Index line = 0; line < lines; line += lines_per_product) {
    const Index count = std::min(lines_per_product, lines - line);
    for (Index first = 0; first < half; first += piece) {
      const Index depth = std::min(piece, half - first);
      for (Index row = 0; row < count; ++row) fold_line(in[line + row], basis.size, first, depth, pairs[row]);
      matmul_by_pairs(count, basis.columns, depth, pairs, basis.last.from(first, 0), out.from(line, 0), ahead,
                      first ? Write::add : Write::assign);
    }
  }
}

// The same for a field's lines that follow each other from its point `start` on.
void stream_lines(const Basis& basis, Index lines, Gated x, Index start, Rows<float> out) {
  for (Index line = 0; line < lines; line += lines_per_product) {
    const Index count = std::min(lines_per_product, lines - line), first = start + line * basis.size;
    const Index length = count * basis.size;
    Lookahead ahead(length * basis.columns / 2);
    if (length <= most_fetched) fetch(ahead, x, first + length, length);
    open_gate(x, first, first + length);
    reduce_lines(basis, count, {x.result() + first, basis.size}, out.from(line, 0), &ahead);
  }
}

// The slices [start, start + count) of a field, each to `inner.rows()` rows of sums.
void reduce_slices(const Basis& basis, Index start, Index count, Gated x, Rows<float> sums, auto run) {
  static thread_local Scratch<float> scratch;
  const LeadingAxis& inner = basis.inner;
  const Index size = basis.size, points = inner.size * size, rows = inner.rows();
  const Rows<float> lines{scratch.reserve(count * rows * scratch_pitch(size)), scratch_pitch(size)};

  // One thread alone goes on to the next slice, and fetches it meanwhile.
  Lookahead next_slice(rows * (points / folds_of(inner) + size * round_up(basis.columns, lanes) / 2));
  const bool fetching = std::is_same_v<decltype(run), Alone> && points * (x.gate ? 3 : 1) <= most_fetched;
  if (fetching) fetch(next_slice, x, (start + 1) * points, points);
  Lookahead* ahead = fetching ? &next_slice : nullptr;

  if (x.gate)
    run(1, count * points,
        [&](Index, Index from, Index to) { open_gate(x, start * points + from, start * points + to); });
  run(count, ceil_div(size, strip_columns), [&](Index slice, Index from, Index to) {
    reduce_axis(inner, {x.result() + (start + slice) * points, size}, size, from, to, lines.from(slice * rows, 0),
                ahead);
  });
  run(1, count * rows, [&](Index, Index from, Index to) {
    reduce_lines(basis, to - from, lines.from(from, 0), sums.from(from, 0), ahead);
  });
}

// The planes [start, start + planes) of a field.
void analyze_planes(const Basis& basis, Index start, Index planes, Gated x, float* spectrum, auto run) {
  static thread_local Scratch<float> slices_scratch, sums_scratch;
  const LeadingAxis &outer = basis.outer, &inner = basis.inner;
  const Index columns = basis.columns, floats = inner.rows() * columns;
  const Index pitch = outer.trivial() ? floats : scratch_pitch(floats);
  const Rows<float> sums{sums_scratch.reserve(planes * outer.rows() * pitch), pitch};

  if (outer.trivial() && inner.trivial()) {
    run(1, planes, [&](Index, Index from, Index to) {
      stream_lines(basis, to - from, x, (start + from) * basis.size, sums.from(from, 0));
    });
  } else if (outer.trivial()) {
    reduce_slices(basis, start, planes, x, {sums.data, columns}, run);
  } else {
    const Rows<float> slices{slices_scratch.reserve(planes * outer.size * pitch), pitch};
    run(1, planes * outer.size, [&](Index, Index from, Index to) {
      for (Index slice = from; slice < to; ++slice)
        reduce_slices(basis, start * outer.size + slice, 1, x, {slices[slice], columns}, Alone{});
    });
    run(planes, ceil_div(floats, strip_columns), [&](Index plane, Index from, Index to) {
      reduce_axis(outer, slices.from(plane * outer.size, 0), floats, from, to, sums.from(plane * outer.rows(), 0),
                  nullptr);
    });
  }
  run(planes, outer.highest + 1, [&](Index plane, Index from, Index to) {
    for (Index j = from; j < to; ++j)
      butterflies<Towards::modes>(basis, j, sums[plane * outer.rows()],
                                  spectrum + (start + plane) * basis.spectrum_floats(), {pitch, columns});
  });
}

}  // namespace

void analyze(const Basis& basis, Index planes, Gated x, float* spectrum, int threads) {
  threads = threads_for(threads, double(planes) * basis.points() * basis.columns);
  const Index together = basis.outer.trivial() && basis.inner.trivial() ? lines_per_product : 1;

  // A thread keeps a whole plane in its own cache. The planes that do not go round are split among all.
  const Index left = planes % threads, parts = std::min<Index>(left * basis.points() / smallest_part, threads);
  const Index whole = parts > left ? planes - left : planes;
  if (whole > 0)
    Together{threads}(1, whole, [&](Index, Index first, Index last) {
      for (Index plane = first; plane < last; plane += together)
        analyze_planes(basis, plane, std::min(together, last - plane), x, spectrum, Alone{});
    });
  if (whole < planes) analyze_planes(basis, whole, left, x, spectrum, Together{int(parts)});
}

void compress(const Basis& shapes, Index lines, Index points, Gated x, float* moments, int threads) {
  const Index length = shapes.size, rank = shapes.columns;
  if (points % length == 0) points *= std::exchange(lines, 1);  // the blocks then follow each other throughout
  const Index blocks = ceil_div(points, length), full = points / length;
  Together{threads_for(threads, double(lines) * points * rank)}(lines, blocks, [&](Index line, Index from, Index to) {
    const Rows<float> out{moments + line * blocks * rank, rank};
    stream_lines(shapes, std::min(to, full) - from, x, line * points + from * length, out.from(from, 0));
    if (to <= full) return;
    static thread_local Scratch<float> scratch;
    float* padded = scratch.reserve(length);
    const Index start = line * points + full * length, end = (line + 1) * points;
    open_gate(x, start, end);
    std::fill(std::copy(x.result() + start, x.result() + end, padded), padded + length, 0.f);
    reduce_lines(shapes, 1, {padded, length}, out.from(full, 0), nullptr);
  });
}

void multiply_lines(Index lines, Rows<const float> in, Rows<const float> table, Rows<float> out, int threads) {
  const Together run{threads_for(threads, double(lines) * in.pitch * out.pitch)};
  run(ceil_div(out.pitch, strip_columns), lines, [&](Index strip, Index from, Index to) {
    const Index column = strip * strip_columns;
    for (Index line = from; line < to; line += lines_per_product)
      matmul(std::min(lines_per_product, to - line), std::min(strip_columns, out.pitch - column), in.pitch,
             {in[line], in.pitch, 1}, table.from(0, column), out.from(line, column));
  });
}

}  // namespace picp
