#include "interpreter.h"

#include "elementary.h"

namespace picp::formula {
namespace {

// The most floats in a buffer: of several samples, of a block in 2D, and in 3D, where a small one is mostly halo.
constexpr Index group_tile = 1600, flat_tile = 10000, solid_tile = 36000;
constexpr Index row_preference = 16;  // long rows stream better, so the last axis is cut last

[[gnu::noinline]] void sum_into(std::span<const Product> terms, std::span<const Index> vectors, float* out) {
  for_each_sum(terms, vectors, [=](Index, Index here, Floats values) PICP_INLINE_LAMBDA { store(out + here, values); });
}

// out = function(a, b), where a and b are the first term and the last.
void apply(Function function, std::span<const Product> terms, std::span<const Index> vectors, float* out,
           float* spare) {
  const auto argument = [&](const Product& term, float* place) -> const float* {
    if (term.factors.size() == 1 && term.stencil.empty() && term.coefficient == 1) return term.factors[0].values;
    sum_into({&term, 1}, vectors, place);
    return place;
  };
  const float *a = argument(terms[0], out), *b = terms.size() > 1 ? argument(terms[1], spare) : a;

#define PICP_CASE(name, formula)                                        \
  case Function::name:                                                  \
    for (const Index at : vectors) {                                    \
      [[maybe_unused]] const Floats x = load(a + at), y = load(b + at); \
      store(out + at, formula);                                         \
    }                                                                   \
    return
  switch (function) {
    PICP_CASE(abs, abs(x));
    PICP_CASE(sign, elementary::sign(x));
    PICP_CASE(heaviside, 0.5f * elementary::sign(x) + 0.5f);
    PICP_CASE(sqrt, elementary::sqrt(x));
    PICP_CASE(exp, elementary::exp(x));
    PICP_CASE(log, elementary::log(x));
    PICP_CASE(sin, elementary::sine<0>(x));
    PICP_CASE(cos, elementary::sine<1>(x));
    PICP_CASE(tan, elementary::sine<0>(x) / elementary::sine<1>(x));
    PICP_CASE(sinh, elementary::sinh(x));
    PICP_CASE(cosh, elementary::cosh(x));
    PICP_CASE(tanh, elementary::tanh(x));
    PICP_CASE(asin, elementary::by_lane(::asinf, x));
    PICP_CASE(acos, elementary::by_lane(::acosf, x));
    PICP_CASE(atan, elementary::by_lane(::atanf, x));
    PICP_CASE(erf, elementary::by_lane(::erff, x));
    PICP_CASE(min, x != x ? x : min(x, y));
    PICP_CASE(max, x != x ? x : max(x, y));
    PICP_CASE(divide, x / y);
    PICP_CASE(pow, elementary::pow(x, y));
    PICP_CASE(gate, x != 0.f ? y : Floats{});
    case Function::sum:;
  }
#undef PICP_CASE
}

// Keeps a loop over two or three floats from becoming a call of memcpy.
PICP_INLINE float in_order(const volatile float& value) { return value; }

PICP_INLINE Index wrapped(Index place, Index points, Index period) {
  while (place < 0) place += period;
  if (place >= points)
    while (place >= period) place -= period;
  return place;
}

// These call the body with the first two coordinates in a box, or the first three.
template <class Body>
PICP_INLINE void for_each_plane(const Point low, const Point high, Body body) {
  for (Index s = low[0]; s < high[0]; ++s)
    for (Index i = low[1]; i < high[1]; ++i) body(s, i);
}
template <class Body>
PICP_INLINE void for_each_row(const Point low, const Point high, Body body) {
  for_each_plane(low, high, [&](Index s, Index i) PICP_INLINE_LAMBDA {
    for (Index j = low[2]; j < high[2]; ++j) body(s, i, j);
  });
}

}  // namespace

Tiling::Tiling(const Program& program, Index samples) : extent_(program.grid), counts_{1, 1, 1, 1} {
  const auto padded = [&](int axis) { return ceil_div(extent_[axis], counts_[axis]) + 2 * program.halo[axis]; };
  const auto pitch = [&] { return round_up(padded(3), lanes); };
  const auto volume = [&] { return padded(1) * padded(2) * pitch(); };
  const Index most = program.halo[1] ? solid_tile : flat_tile;
  while (volume() > most) {
    // A tile at a boundary must hold the points that its ghosts follow from, and its neighbour no ghosts.
    const auto length = [&](int axis) {
      const Index points = extent_[axis] / (counts_[axis] + 1);
      return points < 2 * program.halo[axis] + 5 ? 0 : axis == 3 ? points : points * row_preference;
    };
    const int longest = std::max({1, 2, 3}, [&](int a, int b) { return length(a) < length(b); });
    if (length(longest) == 0) break;
    ++counts_[longest];
  }
  extent_[0] = samples;
  counts_[0] = ceil_div(samples, std::max<Index>(group_tile / volume(), 1));
  strides = {volume(), padded(2) * pitch(), pitch(), 1};
  const Index slack = round_up(program.halo[3], widest_lanes) + widest_lanes;  // margins are rounded to vectors
  origin = round_up(slack + dot(program.halo, strides), widest_lanes);
  floats = round_up(origin + padded(0) * volume() + slack, 2 * widest_lanes) + widest_lanes;  // no power of two
}

Tile Tiling::operator[](Index index) const {
  Tile tile;
  for (int axis = axes - 1; axis >= 0; index /= counts_[axis--]) {
    const Index place = index % counts_[axis], size = extent_[axis] / counts_[axis],
                larger = extent_[axis] % counts_[axis];
    tile.first[axis] = place * size + std::min(place, larger), tile.size[axis] = size + (place < larger);
  }
  return tile;
}

Interpreter::Interpreter(const Program& program, const Tiling& tiling, const Point& strides, int spare_buffers)
    : program_(program), tiling_(tiling), strides_(strides), margins_(1) {
  static thread_local Scratch<float> scratch;
  buffers_ = scratch.reserve((1 + program.buffers + spare_buffers) * tiling.floats) + tiling.floats;
  operands_.reserve(work_of(program)), products_.reserve(work_of(program));  // so that they never move
  const auto add = [&](const Tap& tap, float weight) {
    operands_.push_back({buffer(tap.buffer) + dot(tap.shift, tiling.strides), weight});
  };
  for (const Step& step : program.steps) {
    for (const auto& [coefficient, factors, stencil] : step.terms) {
      const Operand* const first = operands_.data() + operands_.size();
      for (const Tap& tap : factors) add(tap, 1);
      for (const auto& [weight, tap] : stencil) add(tap, weight);
      products_.push_back({coefficient, {first, factors.size()}, {first + factors.size(), stencil.size()}});
    }
    const std::size_t margin = std::ranges::find(margins_, Margin{step.below, step.above}) - margins_.begin();
    if (margin == margins_.size()) margins_.push_back({step.below, step.above});
    steps_.push_back({&step, std::span(products_).last(step.terms.size()), margin});
  }
}

const Interpreter::Lists& Interpreter::lists_for(const Point& size) {
  for (const Lists& lists : lists_)
    if (lists.size == size) return lists;
  Lists& lists = lists_.emplace_back(Lists{size, {}, {}});
  for (const auto& [below, above] : margins_) {
    Point low, high;
    for (int axis = 0; axis < axes; ++axis) low[axis] = -below[axis], high[axis] = size[axis] + above[axis];
    std::vector<Index>& vectors = lists.vectors.emplace_back();
    vectors.reserve(tiling_.floats / lanes);
    for_each_row(low, high, [&](Index s, Index i, Index j) {
      const Index row = dot({s, i, j, 0}, tiling_.strides);
      for (Index k = -round_up(-low[3], lanes); k < high[3]; k += lanes)
        if (vectors.empty() || row + k > vectors.back()) vectors.push_back(row + k);  // two rows' margins may share one
    });
  }
  lists.destinations.reserve(lists.vectors[0].size());
  for_each_row({}, size, [&](Index s, Index i, Index j) {
    for_each_vector(size[3],
                    [&](Index k, int count) { lists.destinations.push_back({dot({s, i, j, k}, strides_), count}); });
  });
  return lists;
}

void Interpreter::fill_buffer(const Compiled& compiled, std::span<const Index> vectors) const {
  const Step& step = *compiled.step;
  if (step.function == Function::sum) return sum_into(compiled.terms, vectors, buffer(step.target));
  apply(step.function, compiled.terms, vectors, buffer(step.target), buffer(-1));
}

void Interpreter::read(int index, const Source& source, Index snapshot, const Tile& tile) const {
  const Input& input = program_.inputs[index];
  const Point inner = tiling_.strides, outer = source.strides, grid = program_.grid, period = input.period;

  // The box that the source gives, in the grid's coordinates. Along a periodic axis it reaches beyond the grid.
  Point low, high;
  for (int axis = 0; axis < axes; ++axis) {
    low[axis] = tile.first[axis] - input.width[axis];
    high[axis] = tile.first[axis] + tile.size[axis] + input.width[axis];
    if (axis && !period[axis]) low[axis] = std::max<Index>(low[axis], 0), high[axis] = std::min(high[axis], grid[axis]);
  }
  const float* const data = source.data + snapshot * source.snapshot_stride;
  float* const base = buffer(index);
  const Index corner = dot(tile.first, inner), begin = std::max<Index>(low[3], 0), end = std::min(high[3], grid[3]);
  // Calls body(the source's row, the buffer's row). Only the few rows beyond the grid need wrapping.
  const auto rows = [=](auto body) PICP_INLINE_LAMBDA {
    const Index first = std::max<Index>(low[2], 0), last = std::min(high[2], grid[2]);
    for_each_plane(low, high, [&](Index s, Index i) PICP_INLINE_LAMBDA {
      const float* const from = data + s * outer[0] + wrapped(i, grid[1], period[1]) * outer[1];
      float* const to = base + (s * inner[0] + i * inner[1] - corner + begin);
      for (Index j = first; j < last; ++j) body(from + j * outer[2], to + j * inner[2]);
      for (Index j = low[2]; j < high[2]; ++j) {
        if (j == first && (j = last) == high[2]) break;
        body(from + wrapped(j, grid[2], period[2]) * outer[2], to + j * inner[2]);
      }
    });
  };
  const Index length = end - begin, below = begin - low[3], above = high[3] - end;  // those two wrap around
  if (outer[3] == 0) {
    rows([=](const float* from, float* to) PICP_INLINE_LAMBDA {
      for_each_vector(below + length + above, [=](Index k, int count) { store(to - below + k, splat(*from), count); });
    });
  } else if (outer[3] == 1 && std::max(below, above) <= std::min(period[3], grid[3] - 1)) {
    const Index before = period[3] - below, after = grid[3] - period[3];
    rows([=](const float* from, float* to) PICP_INLINE_LAMBDA {
      for_each_vector(length, [=](Index k, int count) { store(to + k, load(from + begin + k, count), count); });
      for (Index k = 0; k < below; ++k) to[k - below] = in_order(from[before + k]);
      for (Index k = 0; k < above; ++k) to[length + k] = in_order(from[after + k]);
    });
  } else {
    rows([=](const float* from, float* to) PICP_INLINE_LAMBDA {
      for (Index k = low[3]; k < high[3]; ++k) to[k - begin] = from[wrapped(k, grid[3], period[3]) * outer[3]];
    });
  }

  for (int axis = axes - 1; axis > 0; --axis) {
    if (period[axis]) continue;
    if (tile.first[axis] == 0) fill_ghosts(index, axis, 0, tile, low, high);
    if (tile.first[axis] + tile.size[axis] == grid[axis]) fill_ghosts(index, axis, 1, tile, low, high);
    low[axis] = tile.first[axis] - input.width[axis];
    high[axis] = tile.first[axis] + tile.size[axis] + input.width[axis];
  }
}

// Beyond one face of the box, which is filled already.
void Interpreter::fill_ghosts(int index, int axis, int side, const Tile& tile, Point low, Point high) const {
  const Input& input = program_.inputs[index];
  const Ghosts& ghosts = input.ghosts[axis][side];
  const auto stored = [&](int other, Index place) {  // the values have no ghosts along earlier axes
    return other < axis ? wrapped(place, program_.grid[other], input.period[other]) : place;
  };
  low[axis] = side ? program_.grid[axis] - 1 : 0, high[axis] = low[axis] + 1;
  const Point inner = tiling_.strides, outer = ghosts.values.strides;
  const Index inward = side ? -inner[axis] : inner[axis], corner = dot(tile.first, inner) - low[3];
  const Index length = high[3] - low[3];
  float* const base = buffer(index);

  Index outward = 0;
  for (const Layer& layer : ghosts.layers) {
    outward -= inward;
    const float gain = layer.gain, constant = gain * ghosts.value;
    const std::span weights{layer.weights};
    if (axis == 3 && !ghosts.values.data && weights.size() == 1) {  // most ghosts: a row has one, from one point
      const auto [point, weight] = weights[0];
      for_each_row(low, high,
                   [=, from = point * inward, weight = weight](Index s, Index i, Index j) PICP_INLINE_LAMBDA {
                     float* const face = base + (s * inner[0] + i * inner[1] + j * inner[2] - corner);
                     face[outward] = constant + weight * face[from];
                   });
      continue;
    }
    for_each_row(low, high, [&](Index s, Index i, Index j) PICP_INLINE_LAMBDA {
      float* const face = base + (s * inner[0] + i * inner[1] + j * inner[2] - corner);
      const float* values = ghosts.values.data;
      if (values) values += dot({s, stored(1, i), stored(2, j), low[3]}, outer);
      if (axis == 3) {
        float sum = values ? gain * *values : constant;
        for (const auto& [point, weight] : weights) sum += weight * face[point * inward];
        face[outward] = sum;
        return;
      }
      for_each_vector(length, [&](Index k, int count) PICP_INLINE_LAMBDA {
        Floats sum = values ? gain * load(values + k, count) : splat(constant);
        for (const auto& [point, weight] : weights) sum += weight * load(face + point * inward + k);
        store(face + outward + k, sum, count);
      });
    });
  }
}

Index work_of(const Program& program) {
  Index work = 2 * Index(program.inputs.size());
  for (const Step& step : program.steps)
    for (const Term& term : step.terms) work += 1 + term.factors.size() + term.stencil.size();
  return work;
}

}  // namespace picp::formula
