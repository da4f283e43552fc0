// Selection across rows: each lane of a vector searches its own column, with no branch on the data.
#include "parallel.h"
#include "select.h"
#include "select_keys.h"

namespace picp {
namespace {

// Rows lie far apart, often by a power of two, which puts a whole column in one set of the cache.
// So a panel of columns is first packed, reading each row in runs long enough for the prefetcher.
constexpr Index panel_bytes = 1 << 18, longest_run_bytes = 2048;
constexpr int prefetched_rows = 4;

// (length, width) with rows `stride` apart -> keys (vectors, pitch, lanes).
template <class T>
void pack(const T* x, Index length, Index width, Index stride, Index pitch, KeyOf<T>* panel) {
  constexpr int step = lanes_of<T>;
  for (Index row = 0; row < length; ++row, x += stride, panel += step) {
    const T* ahead = row + prefetched_rows < length ? x + prefetched_rows * stride : x;
    Index column = 0;
    for (; column + step <= width; column += step) {
      __builtin_prefetch(ahead + column);
      store(panel + column * pitch, keys_of<T>(load(x + column)));
    }
    if (column < width) {
      Vector<T> rest{};
      std::memcpy(&rest, x + column, (width - column) * sizeof(T));
      store(panel + column * pitch, keys_of<T>(rest));
    }
  }
}

// Folds the vectors of a packed column, in four independent chains.
template <class Key, class Step, class Merge>
PICP_INLINE Vector<Key> fold(const Key* column, Index length, Key initial, Step step, Merge merge) {
  Vector<Key> chains[4] = {splat(initial), splat(initial), splat(initial), splat(initial)};
  Index row = 0;
  for (; row + 4 <= length; row += 4)
    unroll<4>([&](auto i)
                  PICP_INLINE_LAMBDA { chains[i] = step(chains[i], load(column + (row + i) * lanes_of<Key>)); });
  for (; row < length; ++row) chains[0] = step(chains[0], load(column + row * lanes_of<Key>));
  return merge(merge(chains[0], chains[1]), merge(chains[2], chains[3]));
}

template <class T, class Key = KeyOf<T>>
void select_lanes(const Key* column, Index length, std::span<const Index> ranks, Index width, T* out,
                  Index rank_stride) {
  using Keys = Vector<Key>;
  Keys least = fold(column, length, highest<Key>, lesser, lesser);
  Keys greatest = fold(column, length, lowest<Key>, greater, greater);
  for (Index rank : ranks) {
    Keys bound = bisect(least, greatest, Key(rank), [&](Keys pivot) {
      auto count_above = [&](Keys count, Keys keys) { return count_where(count, keys > pivot); };
      return Key(length) - fold(column, length, Key(0), count_above, std::plus{});
    });
    auto greatest_within = [&](Keys best, Keys keys) { return keys <= bound ? greater(best, keys) : best; };
    auto found = Vector<T>(reorder<Key>(fold(column, length, lowest<Key>, greatest_within, greater)));
    found = spans_nan<T>(least, greatest) ? splat(std::numeric_limits<T>::quiet_NaN()) : found;
    std::memcpy(out, &found, width * sizeof(T));
    out += rank_stride;
  }
}

}  // namespace

template <class T>
void select_columns(const T* x, Index outer, Index length, Index inner, std::span<const Index> ranks, T* out,
                    int threads) {
  constexpr Index step = lanes_of<T>;
  const Index pitch = length | 1;  // odd, so that the packed columns start in different sets
  const Index panel_vectors =
      std::clamp<Index>(panel_bytes / (pitch * vector_bytes), 1, longest_run_bytes / vector_bytes);
  const Index row_vectors = ceil_div(inner, step);
  parallel(threads_for(threads, 4.0 * outer * length * inner), [&](Worker worker) {
    static thread_local Scratch<KeyOf<T>> scratch;
    auto* panel = scratch.reserve(panel_vectors * pitch * step);
    for (auto [vector, last] = worker.share(outer * row_vectors); vector < last;) {
      const Index slab = vector / row_vectors, first = vector % row_vectors * step;
      const Index width = std::min(std::min(panel_vectors, last - vector) * step, inner - first);
      pack(x + slab * length * inner + first, length, width, inner, pitch, panel);
      for (Index column = 0; column < width; column += step, ++vector)
        select_lanes(panel + column * pitch, length, ranks, std::min(step, width - column),
                     out + slab * inner + first + column, outer * inner);
    }
  });
}

template void select_columns(const float*, Index, Index, Index, std::span<const Index>, float*, int);
template void select_columns(const double*, Index, Index, Index, std::span<const Index>, double*, int);

}  // namespace picp
