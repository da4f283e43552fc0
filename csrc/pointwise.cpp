#include "pointwise.h"

#include "gradient_sum.h"
#include "tile.h"

namespace picp {
namespace {

constexpr Index strip_points = 64;  // of a hidden layer, which then stays in the first cache
static_assert(tile_points % strip_points == 0 && strip_points % batch_lanes == 0);

int threads_for_layer(int threads, Index samples, Index points, Index inputs, Index outputs) {
  const Index tiles = samples * ceil_div(points, tile_points);
  return threads_for(int(std::min<Index>(threads, tiles)), double(samples) * points * inputs * outputs);
}

}  // namespace

void linear(Index samples, Field<const float> x, Strided weight, const float* bias, Field<float> out, int threads) {
  parallel(threads_for_layer(threads, samples, x.points, x.channels, out.channels), [&](Worker worker) {
    [[maybe_unused]] const FlushDenormals flush;
    const auto [inputs, sums] = reserve_tiles(tile_points, x.channels, out.channels);
    const Epilogue finish{bias, Activation::none, out, {}};
    for_each_tile(worker, samples, x.points, tile_points, [&](Tile tile, Tile next) {
      Lookahead ahead(out.channels * tile.length * x.channels);
      fetch(ahead, x, next), fetch_outputs(ahead, finish, tile);
      gather(x, tile, inputs);
      matmul(out.channels, tile.length, x.channels, weight, inputs, sums, &ahead);
      write_outputs(finish, sums, tile);
    });
  });
}

void linear_gradients(Index samples, Field<const float> g, Field<const float> x, Affine<float> gradients, int threads) {
  threads = threads_for_layer(threads, samples, x.points, x.channels, g.channels);
  std::vector<GradientSum> parts(threads, {g.channels, x.channels});
  parallel(threads, [&](Worker worker) {
    [[maybe_unused]] const FlushDenormals flush;
    const auto [upstream, inputs] = reserve_tiles(tile_points, g.channels, x.channels);
    for_each_tile(worker, samples, x.points, tile_points, [&](Tile tile, Tile next) {
      Lookahead ahead(g.channels * tile.length * x.channels);
      fetch(ahead, g, next), fetch(ahead, x, next);
      const bool whole_vectors = tile.length % lanes == 0;  // few rows of g are in use at once, so they need no copy
      if (!whole_vectors) gather(g, tile, upstream);
      gather(x, tile, inputs);
      parts[worker.index].add(whole_vectors ? g[tile] : upstream, inputs, tile.length, ahead);
    });
  });
  GradientSum::total(parts, gradients.weight, gradients.bias);
}

void mlp(Index samples, Field<const float> x, Mlp layers, Residual residual, Epilogue finish, int threads) {
  const Field<float> out = finish.out;
  const Index width = layers.hidden;
  const Strided first{layers.first.weight, x.channels, 1}, second{layers.second.weight, width, 1};
  parallel(threads_for_layer(threads, samples, x.points, x.channels + out.channels, width), [&](Worker worker) {
    [[maybe_unused]] const FlushDenormals flush;
    const auto [inputs, hidden, sums] = reserve_tiles(tile_points, x.channels, width, out.channels);
    for_each_tile(worker, samples, x.points, tile_points, [&](Tile tile, Tile next) {
      Lookahead ahead(width * tile.length * (x.channels + out.channels));
      fetch(ahead, x, next), fetch(ahead, residual.x, tile), fetch_outputs(ahead, finish, tile);
      gather(x, tile, inputs);
      for (Index at = 0; at < tile.length; at += strip_points) {
        const Rows<float> strip{hidden.data, strip_points};
        matmul(width, strip_points, x.channels, first, inputs.from(0, at), strip, &ahead);
        with_activation(layers.activation, [=, bias = layers.first.bias]<class Function>() {
          for (Index h = 0; h < width; ++h)
            for (float* z = strip[h]; z < strip[h + 1]; z += batch_lanes)
              store_batch(z, Function{load_batch(z, bias[h])}.value());
        });
        matmul(out.channels, strip_points, width, second, strip, sums.from(0, at), &ahead);
      }
      for (Index channel = 0; channel < residual.x.channels; ++channel) {
        const float gate = residual.gate[channel], *added = residual.x[tile][channel];
        for_each_vector(tile.length, [&, row = sums[channel]](Index at, int count) PICP_INLINE_LAMBDA {
          store(row + at, load(row + at) + gate * load(added + at, count));
        });
      }
      write_outputs(finish, sums, tile);
    });
  });
}

void residual_backward(Index samples, Field<const float> g, Field<const float> slope, Residual residual,
                       Field<float> gated, Field<float> x_gradient, float* gate_gradient, int threads) {
  constexpr Index run = 16 * tile_points;  // no channels meet here, so nothing needs to stay in cache
  threads = threads_for_layer(threads, samples, g.points, g.channels, 4);
  std::vector<double> parts(threads * g.channels);
  parallel(threads, [&](Worker worker) {
    [[maybe_unused]] const FlushDenormals flush;
    for_each_tile(worker, samples, g.points, run, [&](Tile tile, Tile) {
      for (Index channel = 0; channel < g.channels; ++channel) {
        const Index start = g[tile][channel] - g.data;
        const float gate = residual.gate[channel];
        Floats sums{};
        for_each_vector(tile.length, [=, &sums](Index offset, int count) PICP_INLINE_LAMBDA {
          const Index at = start + offset;
          Floats upstream = load(g.data + at, count);
          if (slope) store(gated.data + at, upstream *= load(slope.data + at, count), count);
          store(x_gradient.data + at, upstream * gate, count);
          sums += upstream * load(residual.x.data + at, count);
        });
        parts[worker.index * g.channels + channel] += sum(sums);
      }
    });
  });
  for (Index at = parts.size(); at-- > g.channels;) parts[at - g.channels] += parts[at];
  std::copy_n(parts.begin(), g.channels, gate_gradient);
}

void mlp_backward(Index samples, Field<const float> g, Field<const float> x, Mlp layers, Field<float> x_gradient,
                  Affine<float> first_gradients, Affine<float> second_gradients, int threads) {
  const Index width = layers.hidden;
  const Strided first{layers.first.weight, x.channels, 1}, second{layers.second.weight, width, 1};
  threads = threads_for_layer(threads, samples, x.points, x.channels + g.channels, width);
  std::vector<GradientSum> first_parts(threads, {width, x.channels}), second_parts(threads, {g.channels, width});
  parallel(threads, [&](Worker worker) {
    [[maybe_unused]] const FlushDenormals flush;
    const auto [inputs, upstream, hidden, hidden_gradient] = reserve_tiles(tile_points, x.channels, g.channels, width, width);
    for_each_tile(worker, samples, x.points, tile_points, [&](Tile tile, Tile next) {
      Lookahead ahead(2 * width * tile.length * (x.channels + g.channels));
      fetch(ahead, x, next), fetch(ahead, g, next), fetch(ahead, x_gradient, tile);
      gather(x, tile, inputs);
      gather(g, tile, upstream);
      // Whole vectors, so that the zeros which end the upstream rows also end the hidden gradient's.
      const Index length = round_up(tile.length, lanes);
      matmul(width, length, x.channels, first, inputs, hidden, &ahead);
      matmul(width, length, g.channels, second.transposed(), upstream, hidden_gradient, &ahead);
      with_activation(layers.activation, [&, hidden = hidden, hidden_gradient = hidden_gradient]<class Function>() {
        for (Index h = 0; h < width; ++h)
          for (Index at = 0; at < length; at += batch_lanes) {
            float *value = hidden[h] + at, *gradient = hidden_gradient[h] + at;
            const Function activation{load_batch(value, layers.first.bias[h])};
            const Batch slope = activation.slope();
            store_batch(value, activation.value());
            store_batch(gradient,
                        batch_of([&](int i) PICP_INLINE_LAMBDA { return load(gradient + i * lanes) * slope[i]; }));
          }
      });
      second_parts[worker.index].add(upstream, hidden, length, ahead);
      first_parts[worker.index].add(hidden_gradient, inputs, length, ahead);
      if (x_gradient) matmul(x.channels, tile.length, width, first.transposed(), hidden_gradient, x_gradient[tile]);
    });
  });
  GradientSum::total(first_parts, first_gradients.weight, first_gradients.bias);
  GradientSum::total(second_parts, second_gradients.weight, second_gradients.bias);
}

}  // namespace picp
