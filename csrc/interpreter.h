// Runs a program on one tile of the grid at a time, in cache.
//
// Each input is copied into a buffer, with a halo for its neighbours and ghosts. All buffers have one layout, in
// which rows start on a vector. So a shift is a fixed distance in memory, and a step goes through a list of vectors,
// whatever the tile's shape. It takes a block of them at a time, in registers, so that it dispatches once for each
// term and block.
#pragma once

#include <span>

#include "formula.h"
#include "parallel.h"

namespace picp::formula {

struct Tile {
  Point first, size;
};

// Cuts a batch into tiles: a large grid into blocks, and small ones into groups of samples.
class Tiling {
 public:
  Tiling(const Program& program, Index samples);

  Index count() const { return counts_[0] * counts_[1] * counts_[2] * counts_[3]; }
  Tile operator[](Index index) const;

  Point strides;  // in a buffer
  Index origin;   // of a tile's first point there
  Index floats;   // from one buffer to the next

 private:
  Point extent_, counts_;
};

inline Index dot(const Point& a, const Point& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]; }

constexpr int block_vectors = vector_registers / 4;  // a sum and a product of so many stay in registers

// A term, with its taps as addresses.
struct Operand {
  const float* values;
  float weight;
};
struct Product {
  float coefficient;
  std::span<const Operand> factors, stencil;
};

template <int Count, bool Last, class Out>
PICP_INLINE void sum_block(std::span<const Product> terms, std::span<const Index> vectors, Index first, Out out) {
  std::array<Index, Count> at;
  std::array<Floats, Count> sum{}, product;
  const auto each = [](auto body) PICP_INLINE_LAMBDA { unroll<Count>(body); };
  each([&](int i) PICP_INLINE_LAMBDA {
    at[i] = vectors[Last ? std::min<Index>(first + i, std::ssize(vectors) - 1) : first + i];
  });
  for (const auto& [coefficient, factors, stencil] : terms) {
    if (!stencil.empty()) {
      each([&, tap = stencil[0]](int i) PICP_INLINE_LAMBDA { product[i] = tap.weight * load(tap.values + at[i]); });
      for (const auto& tap : stencil.subspan(1))
        each([&](int i) PICP_INLINE_LAMBDA { product[i] += tap.weight * load(tap.values + at[i]); });
    } else if (!factors.empty()) {
      each([&, tap = factors[0]](int i) PICP_INLINE_LAMBDA { product[i] = load(tap.values + at[i]); });
    } else {
      each([&](int i) PICP_INLINE_LAMBDA { product[i] = splat(1.f); });
    }
    for (std::size_t k = stencil.empty(); k < factors.size(); ++k)
      each([&, tap = factors[k]](int i) PICP_INLINE_LAMBDA { product[i] *= load(tap.values + at[i]); });
    each([&, scale = coefficient](int i) PICP_INLINE_LAMBDA { sum[i] += scale * product[i]; });
  }
  each([&](int i) PICP_INLINE_LAMBDA {
    if (!Last || first + i < std::ssize(vectors)) out(first + i, at[i], sum[i]);
  });
}

// Calls out(i, vectors[i], the terms' sum there) for each of the vectors.
template <class Out>
PICP_INLINE void for_each_sum(std::span<const Product> terms, std::span<const Index> vectors, Out out) {
  Index first = 0;
  for (; first + block_vectors <= std::ssize(vectors); first += block_vectors)
    sum_block<block_vectors, false>(terms, vectors, first, out);
  for (; first < std::ssize(vectors); first += block_vectors / 2)
    sum_block<block_vectors / 2, true>(terms, vectors, first, out);
}

// One thread's buffers. A thread may have only one interpreter at a time.
class Interpreter {
 public:
  // Outputs go to arrays with these `strides`.
  Interpreter(const Program& program, const Tiling& tiling, const Point& strides, int spare_buffers = 0);

  // At the tile's first point.
  float* buffer(int index) const { return buffers_ + index * tiling_.floats + tiling_.origin; }

  void read(int input, const Source& source, Index snapshot, const Tile& tile) const;

  // For each output, `sink_for(output)` gives what takes its vectors: (values, place in a buffer, place in the array,
  // lanes that count).
  template <class SinkFor>
  void run(const Tile& tile, SinkFor sink_for) {
    const Lists& lists = lists_for(tile.size);
    const Index start = dot(tile.first, strides_);
    for (const Compiled& step : steps_) {
      if (!step.step->is_output) {
        fill_buffer(step, lists.vectors[step.margin]);
        continue;
      }
      const auto write =
          [=, sink = sink_for(step.step->target), there = lists.destinations.data()](Index i, Index here, Floats values)
              PICP_INLINE_LAMBDA { sink(values, here, start + there[i].place, there[i].lanes); };
      for_each_sum(step.terms, lists.vectors[0], write);
    }
  }

 private:
  struct Margin {
    Point below, above;
    bool operator==(const Margin&) const = default;
  };
  struct Compiled {
    const Step* step;
    std::span<const Product> terms;
    std::size_t margin;
  };
  struct Destination {
    Index place;
    int lanes;
  };
  // For tiles of one size: their vectors with each margin, and where those without one go.
  struct Lists {
    Point size;
    std::vector<std::vector<Index>> vectors;
    std::vector<Destination> destinations;
  };

  const Lists& lists_for(const Point& size);
  void fill_buffer(const Compiled& step, std::span<const Index> vectors) const;
  void fill_ghosts(int input, int axis, int side, const Tile& tile, Point low, Point high) const;

  const Program& program_;
  const Tiling& tiling_;
  const Point strides_;
  float* buffers_;
  std::vector<Operand> operands_;
  std::vector<Product> products_;
  std::vector<Compiled> steps_;
  std::vector<Margin> margins_;  // the first is none
  std::vector<Lists> lists_;
  [[maybe_unused]] FlushDenormals flush_;
};

// About how many operations the program takes at each point.
Index work_of(const Program& program);

}  // namespace picp::formula
