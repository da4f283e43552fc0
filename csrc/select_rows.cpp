// Selection along a row, after Floyd and Rivest. A sample brackets the rank; one pass counts what lies
// outside the bracket and keeps what lies inside; the few values kept are searched in the same way.
// The counts prove the result. If the sample misled, radix selection runs on the whole row instead.
#include <array>
#include <atomic>
#include <cmath>
#include <mutex>
#include <tuple>

#include "parallel.h"
#include "select.h"
#include "select_keys.h"

namespace picp {
namespace {

constexpr Index longest_unsampled = 8192;
constexpr Index chunk = 4096;  // values between two looks at the counts, which therefore fit a lane

// Writes the lanes with low < key < high to the front of a whole vector at `to`, and returns how many.
template <class T, class Keys>
PICP_INLINE int keep_between(T* to, Vector<T> values, Keys keys, Keys low, Keys high) {
#if defined(__AVX512F__)
  // Compressing in a register and then storing: compressing to memory is microcoded on Zen 4.
  if constexpr (sizeof(T) == 4) {
    auto above = _mm512_cmpgt_epi32_mask(__m512i(keys), __m512i(low));
    auto mask = _mm512_mask_cmplt_epi32_mask(above, __m512i(keys), __m512i(high));
    store(to, Vector<T>(_mm512_mask_compress_ps(values, mask, values)));
    return std::popcount(mask);
  } else {
    auto above = _mm512_cmpgt_epi64_mask(__m512i(keys), __m512i(low));
    auto mask = _mm512_mask_cmplt_epi64_mask(above, __m512i(keys), __m512i(high));
    store(to, Vector<T>(_mm512_mask_compress_pd(values, mask, values)));
    return std::popcount(mask);
  }
#elif defined(__AVX2__)
  static constexpr auto set_bits = [] {  // for each mask, the positions of its set bits, a byte each
    std::array<std::uint64_t, 256> table{};
    for (int mask = 0; mask < 256; ++mask)
      for (int bit = 7; bit >= 0; --bit)
        if (mask >> bit & 1) table[mask] = table[mask] << 8 | bit;
    return table;
  }();
  unsigned mask = _mm256_movemask_ps(__m256((keys > low) & (keys < high)));  // a double sets two bits
  auto sources = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(set_bits[mask]));
  store(to, Vector<T>(_mm256_permutevar8x32_ps(__m256(values), sources)));
  return std::popcount(mask) / (sizeof(T) / 4);
#else
  Keys inside = (keys > low) & (keys < high);
  int kept = 0;
  if (any(inside))
    for (int lane = 0; lane < lanes_of<T>; ++lane) to[kept] = values[lane], kept -= inside[lane];
  return kept;
#endif
}

template <class Key>
PICP_INLINE Index total(Vector<Key> counts) {
  Key sum = 0;
  for (int lane = 0; lane < lanes_of<Key>; ++lane) sum += counts[lane];
  return sum;
}

template <class T>
struct Row {
  using Key = KeyOf<T>;
  const T* values;
  Index length;
  int threads;

  // Merges `partial(first, last)` of each thread's share. The compiler vectorises the plain loops given.
  template <class Result, class Partial, class Merge>
  Result reduce(Result result, Partial partial, Merge merge) const {
    const int workers = threads_for(threads, length);
    if (workers == 1) return partial(0, length);
    std::mutex mutex;
    parallel(workers, [&](Worker worker) {
      auto [first, last] = worker.share(length);
      Result part = partial(first, last);
      std::lock_guard lock(mutex);
      result = merge(result, part);
    });
    return result;
  }

  Index count_through(Key pivot) const {
    auto partial = [&](Index first, Index last) {
      Index count = 0;
      for (; first < last; first += chunk) {
        Key part = 0;
        for (Index i = first, end = std::min(first + chunk, last); i < end; ++i) part += key_of(values[i]) <= pivot;
        count += part;
      }
      return count;
    };
    return reduce(Index(0), partial, std::plus{});
  }

  // The least key, and the greatest that is not above `bound`.
  std::pair<Key, Key> extremes(Key bound = highest<Key>) const {
    auto partial = [&](Index first, Index last) {
      Key least = highest<Key>, greatest = lowest<Key>;
      for (Index i = first; i < last; ++i) {
        Key key = key_of(values[i]), within = -Key(key <= bound);
        least = lesser(least, key);
        greatest = greater(greatest, (key & within) | (lowest<Key> & ~within));
      }
      return std::pair{least, greatest};
    };
    auto merge = [](auto a, auto b) { return std::pair{lesser(a.first, b.first), greater(a.second, b.second)}; };
    return reduce(std::pair{highest<Key>, lowest<Key>}, partial, merge);
  }

  T radix_select(Index rank) const {
    auto [least, greatest] = extremes();
    if (spans_nan<T>(least, greatest)) return std::numeric_limits<T>::quiet_NaN();
    Key bound = bisect(least, greatest, rank, [&](Key pivot) { return count_through(pivot); });
    return value_of<T>(extremes(bound).second);
  }
};

// Two values that enclose the one of this rank, except by rare chance.
template <class T>
std::pair<T, T> bracket(Row<T> row, Index rank, Index samples, double margin) {
  static thread_local Scratch<T> scratch;
  T* sample = scratch.reserve(samples);
  const double stratum = double(row.length) / samples;
  std::uint64_t random = 0;
  for (Index i = 0; i < samples; ++i) {  // one from each stratum, at a random place: fields are periodic
    random = random * 6364136223846793005u + 1442695040888963407u;
    sample[i] = row.values[std::min(Index((i + int(random >> 33) * 0x1p-31) * stratum), row.length - 1)];
  }
  const double expected = rank / stratum;
  const double spread = margin * (std::sqrt(std::max(expected * (1 - expected / samples), 0.0)) + 1);
  auto of_rank = [&](double rank) {
    constexpr T infinity = std::numeric_limits<T>::infinity();
    if (rank < 1) return -infinity;
    return rank > samples ? infinity : Row<T>{sample, samples, 1}.radix_select(Index(rank));
  };
  return {of_rank(expected - spread), of_rank(expected + spread + 1)};
}

// Values equal to an end of the bracket are counted and not kept, so ties cost nothing.
struct Counts {
  std::atomic<Index> below = 0, through_low = 0, inside = 0, through_high = 0;
  std::atomic<bool> nan = false;
};

// Counts one thread's values, and adds those inside the bracket to `kept` while they fit.
template <class T, class Key = KeyOf<T>>
void sift(std::span<const T> share, Key low_key, Key high_key, std::span<T> kept, Counts& counts) {
  using Keys = Vector<Key>;
  constexpr int step = lanes_of<T>;
  const Keys low = splat(low_key), high = splat(high_key);
  Index below = 0, through_low = 0, through_high = 0, held = 0;
  Keys nan{};
  T buffer[2 * chunk + step];
  for (const T *x = share.data(), *end = x + share.size(); x < end;) {
    Keys under_low{}, over_low{}, over_high{};
    auto visit = [&](Vector<T> values) PICP_INLINE_LAMBDA {
      Keys keys = keys_of<T>(values);
      nan = count_where(nan, values != values);
      under_low = count_where(under_low, keys < low);
      over_low = count_where(over_low, keys > low);
      over_high = count_where(over_high, keys > high);
      held += keep_between(buffer + held, values, keys, low, high);
    };
    const Index length = std::min<Index>(chunk, end - x), padding = -length & (step - 1);
    const T* stop = x + length;
    for (; stop - x >= step; x += step) {
      __builtin_prefetch(reinterpret_cast<const char*>(x) + 4096);
      visit(load(x));
    }
    if (padding) {  // with the bracket's lower end, which none of the strict comparisons counts
      Vector<T> rest = splat(value_of<T>(low_key));
      std::memcpy(&rest, x, (stop - x) * sizeof(T));
      visit(rest);
      x = stop;
    }
    below += total<Key>(under_low);
    through_low += length - total<Key>(over_low);
    through_high += length - total<Key>(over_high);
    if (any(nan != 0)) return counts.nan.store(true);
    if (held > chunk || x == end) {
      const Index offset = counts.inside.fetch_add(held);
      if (offset + held <= std::ssize(kept)) std::copy_n(buffer, held, kept.data() + offset);
      held = 0;
    }
  }
  counts.below += below, counts.through_low += through_low, counts.through_high += through_high;
}

template <class T>
T select(Row<T> row, Index rank, double margin) {
  static thread_local Scratch<T> scratch[2];
  for (int level = 0; row.length > longest_unsampled; ++level) {
    const Index samples = std::max<Index>(1024, std::pow(row.length, 2. / 3) / 8);
    const Index capacity = 8 * row.length / std::sqrt(samples);  // a margin of 5 fills up to 5/8 of it
    const std::span kept(scratch[level % 2].reserve(capacity), capacity);
    T low, high;
    std::tie(low, high) = bracket(row, rank, samples, margin);
    Counts counts;
    parallel(threads_for(row.threads, row.length), [&](Worker worker) {
      auto [first, last] = worker.share(row.length);
      sift<T>({row.values + first, row.values + last}, key_of(low), key_of(high), kept, counts);
    });
    if (counts.nan) return std::numeric_limits<T>::quiet_NaN();
    if (rank <= counts.below || rank > counts.through_high) break;
    if (rank <= counts.through_low) return low;
    if (rank > counts.through_low + counts.inside) return high;
    if (counts.inside > capacity) break;
    rank -= counts.through_low;
    row = {kept.data(), counts.inside, row.threads};
  }
  return row.radix_select(rank);
}

}  // namespace

template <class T>
void select_rows(const T* x, Index rows, Index length, std::span<const Index> ranks, double margin, T* out,
                 int threads) {
  // Threads take whole rows if there are enough to go round evenly, and otherwise share each row.
  const bool whole_rows = rows >= 4 * threads || threads_for(threads, length) == 1;
  parallel(whole_rows ? threads_for(threads, 4.0 * rows * length) : 1, [&](Worker worker) {
    for (auto [index, last] = worker.share(rows); index < last; ++index) {
      const Row<T> row{x + index * length, length, whole_rows ? 1 : threads};
      for (Index i = 0; i < std::ssize(ranks); ++i) out[i * rows + index] = select(row, ranks[i], margin);
    }
  });
}

template void select_rows(const float*, Index, Index, std::span<const Index>, double, float*, int);
template void select_rows(const double*, Index, Index, std::span<const Index>, double, double*, int);

}  // namespace picp
