// Bins are found a vector at a time. After the first step few vectors have a value in any bin.
#include "histogram.h"

#include <vector>

#include "parallel.h"
#include "select_keys.h"

namespace picp {
namespace {

template <class T>
using BinOf = std::make_unsigned_t<KeyOf<T>>;

template <class T>
void count(const T* x, Index length, BinOf<T> low, int shift, Index* counts, BinOf<T> bins) {
  using Bin = BinOf<T>;
  constexpr int step = lanes_of<T>;
  Index i = 0;
  for (; i + step <= length; i += step) {
    __builtin_prefetch(reinterpret_cast<const char*>(x + i) + 4096);
    const Vector<Bin> bin = (Vector<Bin>(keys_of<T>(load(x + i))) - low) >> shift;  // keys below wrap round
    const auto inside = bin < bins;
    if (!any(inside)) continue;
    if (!any(bin != bin[0])) {  // ties would wait for each other's increments
      counts[bin[0]] += step;
    } else if (!any(~inside)) {
      unroll<step>([&](auto lane) PICP_INLINE_LAMBDA { ++counts[bin[int(lane)]]; });
    } else {  // a lane outside adds 0 somewhere, since a branch would be mispredicted
      const Vector<Bin> place = bin & (bins - 1);
      unroll<step>([&](auto lane) PICP_INLINE_LAMBDA { counts[place[int(lane)]] -= inside[int(lane)]; });
    }
  }
  for (; i < length; ++i)
    if (const Bin bin = (Bin(key_of(x[i])) - low) >> shift; bin < bins) ++counts[bin];
}

}  // namespace

template <class T>
void histogram(const T* x, Index rows, Index length, const Index* lows, const Index* groups, int shift, Index* counts,
               Index group_count, Index bins, int threads) {
  // Each further thread needs a table of its own, which must not cost more than its counting.
  const Index values = rows * length, size = group_count * bins;
  const int workers = std::clamp<Index>(values / (4 * size), 1, threads_for(threads, values));
  std::vector<std::vector<Index>> tables(workers);
  parallel(workers, [&](Worker worker) {
    if (worker.index) tables[worker.index].resize(size);
    Index* table = worker.index ? tables[worker.index].data() : counts;
    auto [first, last] = worker.share(values);
    for (Index row = first / std::max<Index>(length, 1); first < last; ++row) {
      const Index stop = std::min((row + 1) * length, last);
      count(x + first, stop - first, lows[row], shift, table + groups[row] * bins, bins);
      first = stop;
    }
  });
  for (const auto& table : tables)
    for (Index i = 0; i < std::ssize(table); ++i) counts[i] += table[i];
}

template void histogram(const float*, Index, Index, const Index*, const Index*, int, Index*, Index, Index, int);
template void histogram(const double*, Index, Index, const Index*, const Index*, int, Index*, Index, Index, int);

}  // namespace picp
