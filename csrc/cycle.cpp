#include "cycle.h"

namespace picp::multigrid {
namespace {

// Where k lies: elements are one fewer than the nodes along each axis.
Shape coefficient_shape(const auto& system) {
  Shape shape = system.points;
  for (int a = 3 - system.dimensions; a < 3; ++a) shape[a] -= !system.nodal;
  return shape;
}

Shape layer_shape(Shape points, const Face& boundary) { return points[boundary.axis] = 1, points; }

// The homogeneous system in another type, with its boundaries' transfers copied to `transfers`. It has no k yet.
template <class To, class From>
System<To> converted(const System<From>& from, const To* couplings, const auto& transfers) {
  System<To> to{1, from.dimensions, from.points, {}, {}, from.harmonic, couplings, from.nodal};
  for (int w = 0; w < 2 * from.dimensions; ++w) {
    const Boundary<From>& boundary = from.faces[w];
    const Index rows = from.points[boundary.rows()], columns = from.points[boundary.columns()];
    to.faces[w] = {boundary, {}, {To(boundary.transfer.uniform)}};
    if (!boundary.transfer.data) continue;
    To* copy = transfers(w);
    to.faces[w].transfer = {0, copy, {0, columns, 1}};
    for (Index row = 0; row < rows; ++row)
      for (Index column = 0; column < columns; ++column) *copy++ = To(boundary.transfer.at(row, column));
  }
  return to;
}

template <class T>
const T* data_or_null(const std::vector<T>& values) {
  return values.empty() ? nullptr : values.data();
}

}  // namespace

Cycle::Cycle(const Plan& plan, Arena& arena, int threads) : plan_(plan), threads_(threads) {
  levels_.reserve(plan.grids.size());
  for (const Grid& grid : plan.grids) {
    Level& level = levels_.emplace_back();
    for (float** field : {&level.r, &level.e, &level.spare, &level.gain})
      *field = arena.take<float>(plan.channels * grid.points.count());
    level.k = arena.take<float>(grid.points.count());
    for (int w = 0; w < 6; ++w)
      if (grid.spacing[w / 2] > 0) level.transfers[w] = arena.take<float>(grid.points.count() / grid.points[w / 2]);
  }
  for (float*& field : between_) field = arena.take<float>(plan.channels * plan.grids.front().points.count());
  const Index unknowns = plan.channels * plan.grids.back().points.count();
  matrix_ = arena.take<double>(unknowns * unknowns), column_ = arena.take<double>(unknowns);
}

template <class T>
void Cycle::set_up(const System<T>& sample) {
  auto transfers_of = [&](Level& level, int w) { return level.transfers[6 - 2 * sample.dimensions + w]; };
  System<float> finer = converted(sample, data_or_null(plan_.grids[0].rounded_couplings),
                                  [&](int w) { return transfers_of(finest(), w); });
  if constexpr (std::is_same_v<T, float>) {
    finer.k = sample.k;
  } else {
    float* k = sample.couplings ? finest().spare : finest().k;
    for_each_index(sample.points.count(), threads_, [=, wide = sample.k.data](Index i) { k[i] = float(wide[i]); });
    finer.k = {k};
  }

  for (std::size_t depth = 0; depth < levels_.size(); finer = levels_[depth++].system) {
    const Grid& grid = plan_.grids[depth];
    Level& level = levels_[depth];
    System<float>& system = level.system = finer;
    system.points = grid.points, system.couplings = data_or_null(grid.rounded_couplings);
    system.nodal = !system.couplings, system.harmonic &= depth == 0;  // harmonic faces overcorrect at jumps
    if (depth > 0 || system.couplings) {
      apply(grid.coefficient, coefficient_shape(finer), 1, finer.k.data, {level.k});
      system.k = {level.k};
    }
    for (int w = 0; depth > 0 && w < 2 * system.dimensions; ++w) {
      Boundary<float>& boundary = system.faces[w];
      boundary.spacing = grid.spacing[boundary.axis];
      if (!boundary.transfer.data) continue;
      Separable along = grid.mean;
      along[boundary.axis] = {};
      apply(along, layer_shape(finer.points, boundary), 1, boundary.transfer.data, {transfers_of(level, w)});
      boundary.transfer = {0, transfers_of(level, w), {0, grid.points[boundary.columns()], 1}};
    }
    if (depth + 1 < levels_.size()) find_gain(level, grid);
  }
  factor_coarsest();
}

template void Cycle::set_up(const System<float>&);
template void Cycle::set_up(const System<double>&);

void Cycle::run(std::size_t depth) {
  if (depth + 1 == levels_.size()) return solve_coarsest();
  Level &level = levels_[depth], &coarse = levels_[depth + 1];
  const Grid& next = plan_.grids[depth + 1];

  for_each_index(level.system.size(), threads_,
                 [e = level.e, r = level.r, gain = level.gain, step = plan_.steps[0]](Index i) {
                   e[i] = step * (gain[i] * r[i]);
                 });
  for (float step : std::span(plan_.steps).subspan(1)) relax(level, step);
  free_residual<float>(level.system, level.e, as_source(level.system, level.r), {level.spare}, threads_);
  apply(next.down, level.system.points, plan_.channels, level.spare, {coarse.r});
  fold(coarse.system, coarse.r, threads_);
  run(depth + 1);
  apply(next.up, next.points, plan_.channels, coarse.e, {level.e, 1, true});
  for (float step : plan_.steps) relax(level, step);
}

// On `count` fields of `shape`. The last axis is the slowest, so it is taken where the fields are smallest.
void Cycle::apply(const Separable& map, Shape shape, Index count, const float* from, banded::Output to) {
  const bool grows = map[2].rows > map[2].width;
  auto left = std::ranges::count_if(map, &banded::Matrix::rows);
  if (left == 0) std::copy_n(from, count * shape.count(), to.data);
  for (int axis : grows ? std::array{2, 1, 0} : std::array{0, 1, 2}) {
    if (!map[axis].rows) continue;
    const banded::Output out = --left ? banded::Output{between_[left % 2]} : to;
    const Index inner = (axis < 1 ? shape[1] : 1) * (axis < 2 ? shape[2] : 1);
    banded::multiply(map[axis], from, count * shape.count() / shape[axis] / inner, inner, out, threads_);
    shape[axis] = map[axis].rows, from = out.data;
  }
}

void Cycle::find_gain(Level& level, const Grid& grid) {
  if (level.system.couplings) {
    const Index points = grid.points.count();
    apply(grid.around, coefficient_shape(level.system), 1, level.k, {level.e});
    for (int c = 0; c < plan_.channels; ++c)
      for_each_index(points, threads_,
                     [bound = level.gain + c * points, around = level.e, factor = grid.factors[c]](Index i) {
                       bound[i] = factor * around[i];
                     });
  } else {
    interior_bound(level.system, level.e, level.gain, threads_);
  }
  invert_bound(level.system, level.gain, threads_);
}

void Cycle::relax(Level& level, float step) {
  free_residual<float>(level.system, level.e, as_source(level.system, level.r), {level.spare, level.gain, step},
                       threads_);
  std::swap(level.e, level.spare);
}

// In double, since a slender beam's matrix is too ill-conditioned for float. It is the volumes' inverse times a
// positive definite one, so elimination needs no pivoting. Columns are contiguous.
void Cycle::factor_coarsest() {
  const System<float>& rounded = levels_.back().system;
  const Index n = rounded.size();
  const std::vector<double> k(rounded.k.data, rounded.k.data + coefficient_shape(rounded).count());
  std::vector<double> transfers(6 * n), probe(n);
  System<double> system =
      converted(rounded, data_or_null(plan_.grids.back().couplings), [&](int w) { return &transfers[w * n]; });
  system.k = {k.data()};

  // The shift keeps the matrix regular: on the vectors that are not constrained, or on all if the system floats.
  const double shift = absorption(system, 1), unshifted = system.floats() ? 0 : shift;
  for (Index j = 0; j < n; ++j) {
    double* column = matrix_ + j * n;
    std::ranges::fill(probe, 0), probe[j] = 1;
    constrain(system, probe.data(), 1);
    free_residual<double>(system, probe.data(), {}, {column}, 1);
    constrain(system, column, 1);
    for (Index i = 0; i < n; ++i) column[i] = (i == j ? shift : 0) - unshifted * probe[i] - column[i];
  }
  for (Index j = 0; j < n; ++j) {
    double* pivot = matrix_ + j * n;
    pivot[j] = 1 / pivot[j];
    for (double* column = pivot + n; column < matrix_ + n * n; column += n)
      if (const double factor = column[j] * pivot[j]; factor != 0)
        for (Index i = j + 1; i < n; ++i) column[i] -= factor * pivot[i];
  }
}

void Cycle::solve_coarsest() {
  Level& level = levels_.back();
  const Index n = level.system.size();
  std::copy_n(level.r, n, level.e);
  constrain(level.system, level.e, 1);
  double* x = column_;
  std::copy_n(level.e, n, x);
  auto eliminate = [&](Index j, Index begin, Index end) {
    const double *column = matrix_ + j * n, factor = x[j] * column[j];
    for (Index i = begin; i < end; ++i) x[i] -= factor * column[i];
    return factor;
  };
  for (Index j = 0; j < n; ++j) eliminate(j, j + 1, n);
  for (Index j = n - 1; j >= 0; --j) level.e[j] = float(eliminate(j, 0, j));
}

}  // namespace picp::multigrid
