// Kernels that mix channels work on tiles: a run of points of one sample, with all its channels,
// copied to scratch rows that stay in cache whatever the field's strides are.
#pragma once

#include "activation.h"
#include "layer.h"
#include "lookahead.h"
#include "parallel.h"

namespace picp {

constexpr Index tile_points = 256;
static_assert(tile_points % batch_lanes == 0);

// Calls body(tile, next) for this worker's share of the tiles, in order. The last one's next is empty.
template <class Body>
void for_each_tile(Worker worker, Index samples, Index points, Index length, Body&& body) {
  const Index per_sample = ceil_div(points, length);
  const auto share = worker.share(samples * per_sample);
  const auto tile_at = [&](Index index) {
    const Index start = index % per_sample * length;
    return index < share.second ? Tile{index / per_sample, start, std::min(length, points - start)} : Tile{};
  };
  for (Index index = share.first; index < share.second; ++index) body(tile_at(index), tile_at(index + 1));
}

// Has a tile of a field fetched, if the field is there. It has more rows than the hardware would follow.
template <class T>
void fetch(Lookahead& ahead, Field<T> field, Tile tile) {
  if (field) ahead.add(field[tile].data, field.points, field.channels, tile.length);
}

// Rows of scratch for each of several tiles of `length` points, with the given numbers of channels.
template <class... Counts>
std::array<Rows<float>, sizeof...(Counts)> reserve_tiles(Index length, Counts... channels) {
  static thread_local Scratch<float> scratch;
  const Index pitch = scratch_pitch(round_up(length, batch_lanes));
  float* next = scratch.reserve((channels + ...) * pitch);
  return {Rows<float>{std::exchange(next, next + channels * pitch), pitch}...};
}

// Copies a tile to scratch, where each row ends in zeros up to a whole vector.
inline void gather(Field<const float> field, Tile tile, Rows<float> to) {
  const Rows<const float> from = field[tile];
  for (Index channel = 0; channel < field.channels; ++channel)
    for_each_vector(tile.length, [row = from[channel], copy = to[channel]](Index at, int count)
                                     PICP_INLINE_LAMBDA { store(copy + at, load(row + at, count)); });
}

inline void fetch_outputs(Lookahead& ahead, const Epilogue& finish, Tile tile) {
  fetch(ahead, finish.out, tile), fetch(ahead, finish.slope, tile);
}

// Writes a tile of the layer's outputs from its sums.
inline void write_outputs(const Epilogue& finish, Rows<const float> sums, Tile tile) {
  with_activation(finish.activation, [&]<class Function>() {
    for (Index channel = 0; channel < finish.out.channels; ++channel) {
      const float offset = finish.bias ? finish.bias[channel] : 0;
      const float* row = sums[channel];
      float* values = finish.out[tile][channel];
      float* slopes = finish.slope ? finish.slope[tile][channel] : nullptr;
      for (Index at = 0; at < tile.length; at += batch_lanes) {
        const Function activated{load_batch(row + at, offset)};
        store_batch(values + at, activated.value(), tile.length - at);
        if (slopes) store_batch(slopes + at, activated.slope(), tile.length - at);
      }
    }
  });
}

}  // namespace picp
