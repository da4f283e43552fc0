// The spectral layer: a truncated Fourier transform, a product per mode, and the transform's adjoint.
//
// Only the kept modes are computed, as one real matrix product per axis. The last axis goes between
// points and complex numbers. A leading axis goes between points and the sums against cos(k t) and
// sin(k t), which serve both +k and -k, so it takes half the work of a complex product.
// The angle t is measured from the middle of the axis. There the cosines are even and the sines odd,
// which halves every product again.
//
// A spectrum is (samples, channels, *modes) of interleaved real and imaginary parts.
#pragma once

#include "layer.h"

namespace picp {

// A leading axis. The default stands in for an axis that the grid does not have.
struct LeadingAxis {
  static constexpr std::int32_t first_slot = 0;

  Index size = 1, highest = 0, modes = 1;
  Rows<const float> table{};                // (rows, size): cos 0, then sin k and cos k for k = 1..highest
  const std::int32_t* slots = &first_slot;  // where the spectrum keeps k = -highest..highest; -1 if nowhere

  Index rows() const { return 2 * highest + 1; }
  bool trivial() const { return size == 1 && highest == 0; }
};

// The tables for analysis end in the middle. If a point lies there, it meets itself, and has half the weight.
struct Basis {
  LeadingAxis outer, inner;
  Index size, columns;     // of the last axis: its points, and twice its modes
  Rows<const float> last;  // cos and -sin in turn: (size, columns) for analysis, (columns, size) for synthesis
  const float* phases;     // like one plane's spectrum: from the middle of the grid to its corner, with the gain

  Index points() const { return outer.size * inner.size * size; }
  Index spectrum_floats() const { return outer.modes * inner.modes * columns; }
};

// A field, or given a gate, its product with that, which is kept.
struct Gated {
  const float *values, *gate;
  float* product;

  const float* result() const { return gate ? product : values; }
};

// The spectrum of each of `planes` scalar fields.
void analyze(const Basis& basis, Index planes, Gated x, float* spectrum, int threads);

// The 1x1 convolution that runs beside the spectral one. x may be absent.
struct Skip {
  Field<const float> x;
  Strided weight;
};

// finish(adjoint of analyze(spectrum) + skip), written once.
// The workspace has samples * outer.rows() * inner.rows() rows, of channels * columns floats and a vector more.
void synthesize(const Basis& basis, Index samples, const float* spectrum, Rows<float> workspace, Skip skip,
                Epilogue finish, int threads);

// The same two for a long line that is cut into blocks, of which the last may be short. `shapes` is a
// basis of one axis, even and odd in turn, that serves every block, and the moments are (lines, blocks, shapes.columns).
void compress(const Basis& shapes, Index lines, Index points, Gated x, float* moments, int threads);
void expand(const Basis& shapes, Index samples, const float* moments, Skip skip, Epilogue finish, int threads);

// out = in table, between such moments and the modes. The rows of `in` and `out` are as long as their pitches.
void multiply_lines(Index lines, Rows<const float> in, Rows<const float> table, Rows<float> out, int threads);

// A matrix of complex vectors, one lane pair per mode, or the conjugate transpose of one.
struct ModeMatrix {
  const float* data;
  Index rows, columns;  // as stored
  bool adjoint;
};

// out = a b for each mode. `floats` is twice the number of modes.
void mix(ModeMatrix a, ModeMatrix b, Index floats, float* out, int threads);

}  // namespace picp
