// Runs a program on one tile of the grid at a time, in cache.
//
// Each input is copied into a buffer, with a halo for its neighbours and ghosts. All buffers have one layout, so a
// shift is a fixed distance in memory, and a step is a single loop from the tile's first point to its last. That loop
// also covers the halo between rows, where its results mean nothing and are never used.
#pragma once

#include "formula.h"
#include "parallel.h"

namespace picp::formula {

struct Tile {
  Point first, size;
  bool operator==(const Tile&) const = default;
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

// One thread's buffers. A thread may have only one interpreter at a time.
class Interpreter {
 public:
  Interpreter(const Program& program, const Tiling& tiling, int spare_buffers = 0);

  // Both point at the tile's first point.
  float* buffer(int index) const { return buffers_ + index * tiling_.floats + tiling_.origin; }
  const float* output(int index) const { return buffer(program_.outputs[index]); }

  void read(int input, const Source& source, Index snapshot, const Tile& tile) const;
  void run(const Tile& tile) const;

  // Calls body(place in a buffer, place in an array with these `strides`, lanes) for each vector of the tile.
  template <class Body>
  PICP_INLINE void for_each_vector_of(const Tile& tile, const Point& strides, Body body) const {
    const Point inner = tiling_.strides, outer = strides, size = tile.size;
    const Index start = dot(tile.first, outer);
    for (Index s = 0; s < size[0]; ++s)
      for (Index i = 0; i < size[1]; ++i) {
        Index here = s * inner[0] + i * inner[1], there = start + s * outer[0] + i * outer[1];
        for (Index j = 0; j < size[2]; ++j, here += inner[2], there += outer[2])
          for_each_vector(size[3], [&](Index k, int count) PICP_INLINE_LAMBDA { body(here + k, there + k, count); });
      }
  }

  // A step, with its taps as addresses.
  struct Product {
    float coefficient;
    int count;
    const float* const* factors;
  };

 private:
  void fill_ghosts(int input, int axis, int side, const Tile& tile, Point low, Point high) const;

  const Program& program_;
  const Tiling& tiling_;
  float* buffers_;
  std::vector<const float*> factors_;
  std::vector<Product> products_;  // of all steps in turn
  [[maybe_unused]] FlushDenormals flush_;
};

// About how many operations the program takes at each point.
Index work_of(const Program& program);

}  // namespace picp::formula
