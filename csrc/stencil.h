// Walks a batch of 1D to 3D grids row by row, with each point's neighbours and the weights of the boundaries.
// A neighbour beyond a boundary is the point itself, so every difference across one is zero.
#pragma once

#include <array>
#include <limits>

#include "grid.h"
#include "parallel.h"

namespace picp::stencil {

// Long rows are cut into strips, which threads can share and whose buffers stay in cache.
constexpr Index strip_width = 1024;

// The part [begin, end) of a row. An inner row touches no boundary of the leading axes, and follows its neighbours on
// both. Most rows are inner, and short enough that looking this up would cost as much as their arithmetic.
template <bool Inner>
struct Row {
  static constexpr bool inner = Inner;
  Index sample, begin, end;
  Index offset;                        // of the whole row within its sample
  std::array<Index, 2> at;             // along the two leading axes
  std::array<Index, 2> before, after;  // the distance to the neighbouring rows: zero at a boundary
  std::array<bool, 2> follows;         // whether this thread has walked the row before

  auto* in(const auto& samples) const { return samples.data + sample * samples.stride + offset; }
  auto weights(const auto& axes, int a) const { return Inner ? axes[a].inner : axes[a].at(at[a]); }
  Index ahead() const { return std::max(after[0], after[1]); }  // to the neighbour that is not yet in cache
};

// Calls body(row) for a worker's share of the rows, in the order sample, strip, plane, row.
template <int Dimensions, class Body>
PICP_INLINE void for_each_row(const auto& grid, Worker worker, Body&& body) {
  const Index depth = Dimensions == 3 ? grid.axes[0].points : 1, height = Dimensions >= 2 ? grid.axes[1].points : 1;
  const Index width = grid.axes[2].points, strip = even_piece(width, strip_width), strips = ceil_div(width, strip);
  const auto [first, last] = worker.share(grid.batch * strips * depth * height);

  for (Index plane = first / height; plane * height < last; ++plane) {
    const Index z = plane % depth, sample = plane / depth / strips;
    const Index begin = plane / depth % strips * strip, end = std::min(begin + strip, width);
    const Index below = z > 0 ? height * width : 0, above = z < depth - 1 ? height * width : 0;
    const Index walked = plane * height - first, stop = std::min(height, last - plane * height);
    auto offset = [&](Index y) { return (z * height + y) * width; };

    for (Index y = std::max<Index>(-walked, 0); y < stop; ++y) {
      const bool follows_plane = z > 0 && walked + y >= height, follows_row = y > 0 && walked + y > 0;
      if (follows_row && (Dimensions < 3 || (follows_plane && above)))
        for (; y < stop - 1; ++y)
          body(Row<true>{sample, begin, end, offset(y), {z, y}, {below, width}, {above, width}, {true, true}});
      const Index front = y > 0 ? width : 0, back = y < height - 1 ? width : 0;
      const std::array follows{follows_plane, follows_row};
      body(Row<false>{sample, begin, end, offset(y), {z, y}, {below, front}, {above, back}, follows});
    }
  }
}

template <int Dimensions, class Body>
PICP_INLINE void for_each_leading_axis(Body&& body) {
  unroll<Dimensions - 1>([&](int i) PICP_INLINE_LAMBDA { body(3 - Dimensions + i); });
}

// Each lane's left neighbour, where the vector `previous` comes before `v`.
template <class V>
PICP_INLINE V shift_in(V previous, V v) {
  return shuffle<[](int i) { return i + int(sizeof(V) / sizeof(V{}[0])) - 1; }>(previous, v);
}

// One vector of a row. Only the row's last vector, the tail, can be short or lack a right neighbour.
template <class T, bool Tail>
struct Span {
  using V = Vector<T>;
  static constexpr bool tail = Tail;
  Index x;
  int count;

  PICP_INLINE V load(const T* row) const { return Tail ? picp::load(row + x, count) : picp::load(row + x); }
  PICP_INLINE void store(T* row, V v) const { Tail ? picp::store(row + x, v, count) : picp::store(row + x, v); }
  // v, with `fill` in the lanes past the end of the row.
  PICP_INLINE V filled(V v, T fill) const { return Tail ? (lane_numbers<T>() < count ? v : splat(fill)) : v; }
  // The neighbours along the row of `centre`, which was loaded from here.
  PICP_INLINE V left(const T* row, V centre) const { return shift_in(splat(row[x > 0 ? x - 1 : 0]), centre); }
  PICP_INLINE V right(const T* row, V centre) const {
    if constexpr (!Tail) return picp::load(row + x + 1);
    return lane_numbers<T>() < count - 1 ? shuffle<[](int i) { return i + 1; }>(centre, centre) : centre;
  }
};

template <class T>
constexpr Index tail_of(Index width) {
  return (width - 1) & -Index(lanes_of<T>);
}

struct Range {
  Index begin, end;
};

// Calls body(span) for each vector of `row`, a Row or a Range, in a grid `width` wide.
template <class T, class Body>
PICP_INLINE void for_each_span(const auto& row, Index width, Body&& body) {
  const Index tail = tail_of<T>(width);
  for (Index x = row.begin; x < std::min(row.end, tail); x += lanes_of<T>) body(Span<T, false>{x, lanes_of<T>});
  if (row.end == width) body(Span<T, true>{tail, int(width - tail)});
}

// Less one, the bits of the positive finite numbers are the smallest unsigned integers.
template <class T>
class PositiveCheck {
 public:
  PICP_INLINE void add(Vector<T> k) {
    Bits bits = Bits(k) - 1;
    largest_ = bits > largest_ ? bits : largest_;
  }
  bool passed() const {
    for (int lane = 0; lane < lanes_of<T>; ++lane)
      if (largest_[lane] >= std::bit_cast<Unsigned>(std::numeric_limits<T>::max())) return false;
    return true;
  }

 private:
  using Unsigned = std::make_unsigned_t<IntegerLike<T>>;
  using Bits = Vector<Unsigned>;
  Bits largest_{};
};

// A batch that outgrows the cache is bound by memory. Its inputs are then fetched ahead, since the hardware loses
// the trail at each page, and its outputs bypass the cache, which would read every line before writing it.
template <class T>
class Traffic {
 public:
  Traffic(const Grid<T>& grid, const T* out, const T* second_out = nullptr)
      : large_(grid.batch * grid.points() >= 1 << 22),
        streams_(large_ && !sanitized &&
                 (std::uintptr_t(out) | std::uintptr_t(second_out) | sizeof(T) * grid.axes[2].points) % 64 == 0) {}

  bool large() const { return large_; }

  PICP_INLINE void prefetch(Index offset, auto... rows) const {
    if (large_) (__builtin_prefetch(rows + offset + 512), ...);
  }

#if defined(__AVX2__)
  PICP_INLINE void store(auto span, T* row, Vector<T> v) const {
    if (!streams_) return span.store(row, v);
    asm("vmovntps %1, %0" : "=m"(*reinterpret_cast<Vector<T>*>(row + span.x)) : "v"(v));
  }
  ~Traffic() { _mm_sfence(); }
#else
  PICP_INLINE void store(auto span, T* row, Vector<T> v) const { span.store(row, v); }
#endif

 private:
  bool large_, streams_;
};

// The weights of the points x, x + 1, ... of an axis. A point beyond a boundary is the one before it.
template <class T>
PICP_INLINE Weights<Vector<T>> weights_from(const Axis<T>& axis, Index x) {
  auto lane_of = [&](Index point) { return int(std::clamp<Index>(point - x, -1, lanes_of<T>)); };
  auto is_first = lane_numbers<T>() <= lane_of(0), is_last = lane_numbers<T>() >= lane_of(axis.points - 1);
  auto pick = [&](auto member) PICP_INLINE_LAMBDA {
    return is_first ? splat(axis.first.*member) : is_last ? splat(axis.last.*member) : splat(axis.inner.*member);
  };
  using W = Weights<T>;
  return {pick(&W::scale), pick(&W::conductance), pick(&W::ghost), pick(&W::supply)};
}

}  // namespace picp::stencil
