#include "interpreter.h"

#include <span>

#include "elementary.h"

namespace picp::formula {
namespace {

using Product = Interpreter::Product;

constexpr int block_vectors = vector_registers / 4;    // a sum and a product of so many stay in registers
constexpr Index slack = 8 * widest_lanes;              // around a buffer, for loops that run in whole blocks
constexpr Index flat_tile = 5000, solid_tile = 24000;  // floats with the halo. In 3D a small tile is mostly halo.
constexpr Index row_preference = 16;                   // long rows stream better, so the last axis is cut last

template <int Count>
using Block = std::array<Floats, Count>;

// Adds a term to Count vectors of a sum. Dispatching once for a whole block is what makes interpreting cheap.
template <int Count>
PICP_INLINE void add(Block<Count>& sum, const Product& term, Index at) {
  const Floats coefficient = splat(term.coefficient);
  if (term.count == 0) return unroll<Count>([&](int i) PICP_INLINE_LAMBDA { sum[i] += coefficient; });
  const float* factor = term.factors[0] + at;
  if (term.count == 1)
    return unroll<Count>([&](int i) PICP_INLINE_LAMBDA { sum[i] += coefficient * load(factor + i * lanes); });
  Block<Count> product;
  unroll<Count>([&](int i) PICP_INLINE_LAMBDA { product[i] = load(factor + i * lanes); });
  for (int k = 1; k < term.count; ++k) {
    factor = term.factors[k] + at;
    unroll<Count>([&](int i) PICP_INLINE_LAMBDA { product[i] *= load(factor + i * lanes); });
  }
  unroll<Count>([&](int i) PICP_INLINE_LAMBDA { sum[i] += coefficient * product[i]; });
}

template <int Count>
PICP_INLINE void sum_block(std::span<const Product> terms, Index at, float* out) {
  Block<Count> sum{};
  for (const Product& term : terms) add<Count>(sum, term, at);
  unroll<Count>([&](int i) PICP_INLINE_LAMBDA { store(out + at + i * lanes, sum[i]); });
}

[[gnu::noinline]] void sum_terms(std::span<const Product> terms, Index first, Index last, float* out) {
  constexpr int half = block_vectors / 2;
  for (; last - first > half * lanes; first += block_vectors * lanes) sum_block<block_vectors>(terms, first, out);
  if (first < last) sum_block<half>(terms, first, out);
}

// out = function(a, b), where a and b are the first term and the last.
[[gnu::noinline]] void apply(Function function, std::span<const Product> terms, Index first, Index last, float* out,
                             float* spare) {
  const auto argument = [&](const Product& term, float* place) -> const float* {
    if (term.count == 1 && term.coefficient == 1) return term.factors[0];
    sum_terms({&term, 1}, first, last, place);
    return place;
  };
  const float *a = argument(terms[0], out), *b = terms.size() > 1 ? argument(terms[1], spare) : a;

#define PICP_CASE(name, formula)                                        \
  case Function::name:                                                  \
    for (Index at = first; at < last; at += lanes) {                    \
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

PICP_INLINE Index wrapped(Index place, Index points, Index period) {
  while (place < 0) place += period;
  if (place >= points)
    while (place >= period) place -= period;
  return place;
}

// Calls body(i, j, k) for the first three coordinates in a box.
template <class Body>
PICP_INLINE void for_each_row(const Point low, const Point high, Body body) {
  for (Index s = low[0]; s < high[0]; ++s)
    for (Index i = low[1]; i < high[1]; ++i)
      for (Index j = low[2]; j < high[2]; ++j) body(s, i, j);
}

}  // namespace

Tiling::Tiling(const Program& program, Index samples) : extent_(program.grid), counts_{1, 1, 1, 1} {
  const auto padded = [&](int axis) { return ceil_div(extent_[axis], counts_[axis]) + 2 * program.halo[axis]; };
  const auto volume = [&] { return padded(1) * padded(2) * padded(3); };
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
  counts_[0] = ceil_div(samples, std::max<Index>(flat_tile / 2 / volume(), 1));
  strides = {volume(), padded(2) * padded(3), padded(3), 1};
  origin = round_up(slack + dot(program.halo, strides), widest_lanes);
  floats = round_up(origin + padded(0) * volume() + slack, 2 * widest_lanes) + widest_lanes;  // no power of two
}

Tile Tiling::operator[](Index index) const {
  Tile tile;
  for (int axis = axes - 1; axis >= 0; index /= counts_[axis--]) {
    const Index place = index % counts_[axis];
    tile.first[axis] = extent_[axis] * place / counts_[axis];
    tile.size[axis] = extent_[axis] * (place + 1) / counts_[axis] - tile.first[axis];
  }
  return tile;
}

Interpreter::Interpreter(const Program& program, const Tiling& tiling, int spare_buffers)
    : program_(program), tiling_(tiling) {
  static thread_local Scratch<float> scratch;
  buffers_ = scratch.reserve((1 + program.buffers + spare_buffers) * tiling.floats) + tiling.floats;
  factors_.reserve(work_of(program));  // so that they never move
  for (const Step& step : program.steps)
    for (const Term& term : step.terms) {
      products_.push_back({term.coefficient, int(term.factors.size()), factors_.data() + factors_.size()});
      for (const Tap& tap : term.factors) factors_.push_back(buffer(tap.buffer) + dot(tap.shift, tiling.strides));
    }
}

void Interpreter::run(const Tile& tile) const {
  const Product* terms = products_.data();
  const Index end = dot({tile.size[0] - 1, tile.size[1] - 1, tile.size[2] - 1, tile.size[3]}, tiling_.strides);
  for (const Step& step : program_.steps) {
    const Index first = -round_up(dot(step.below, tiling_.strides), lanes),
                last = end + dot(step.above, tiling_.strides);
    const std::span own{terms, step.terms.size()};
    if (step.function == Function::sum) {
      sum_terms(own, first, last, buffer(step.buffer));
    } else {
      apply(step.function, own, first, last, buffer(step.buffer), buffer(-1));
    }
    terms += own.size();
  }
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
  const auto rows = [&](auto body) PICP_INLINE_LAMBDA {
    for_each_row(low, high, [&](Index s, Index i, Index j) PICP_INLINE_LAMBDA {
      body(data + s * outer[0] + wrapped(i, grid[1], period[1]) * outer[1] + wrapped(j, grid[2], period[2]) * outer[2],
           s * inner[0] + i * inner[1] + j * inner[2] - corner);
    });
  };
  const auto column = [&](Index k) {
    const Index from = wrapped(k, grid[3], period[3]) * outer[3];
    rows([&](const float* row, Index at) PICP_INLINE_LAMBDA { base[at + k] = row[from]; });
  };
  rows([&](const float* row, Index at) PICP_INLINE_LAMBDA {
    float* const to = base + (at + begin);
    if (outer[3] == 1) {
      for_each_vector(end - begin, [&](Index k, int count) { store(to + k, load(row + begin + k, count), count); });
    } else if (outer[3] == 0) {
      for_each_vector(end - begin, [&, value = splat(*row)](Index k, int count) { store(to + k, value, count); });
    } else {
      for (Index k = 0; k < end - begin; ++k) to[k] = row[(begin + k) * outer[3]];
    }
  });
  for (Index k = low[3]; k < begin; ++k) column(k);
  for (Index k = end; k < high[3]; ++k) column(k);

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
    for (const Term& term : step.terms) work += 1 + term.factors.size();
  return work;
}

}  // namespace picp::formula
