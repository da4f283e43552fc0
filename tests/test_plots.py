from types import SimpleNamespace

import numpy as np
import pytest
import torch

from picp_fast import plots
from picp_fast.conformal import Band

pytestmark = pytest.mark.filterwarnings("error")

SQUARE = np.array([[0.0, 1, 1, 0, 0.5], [0, 0, 1, 1, 0.5]])
TRIANGLES = np.array([[0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 0, 4]])


def band_around(prediction, below=0.25, above=0.25):
    return Band(prediction, prediction, prediction - below, prediction + above)


def panels(figure, title):
    return [axes for axes in figure.axes if axes.get_title().startswith(title)]


def images(figure, title):
    return [axes.images[0].get_array().filled(np.nan) for axes in panels(figure, title)]


def line(axes, label):
    return next(line for line in axes.lines if line.get_label() == label).get_xydata()


def test_each_panel_shows_the_chosen_sample_with_the_first_axis_across():
    x, y, prediction, residual, radius = torch.rand(5, 3, 1, 6, 4) + 0.1
    band = band_around(prediction, radius, radius)
    figure = plots.plot_band(band, y, sample=-2, x=x, residual=residual, log_inputs=[0])
    shown = [axes.images[0] for axes in figure.axes if axes.images]
    for image, field in zip(shown, (x, y, prediction, prediction - y, residual, 2 * radius), strict=True):
        np.testing.assert_allclose(image.get_array(), field[1, 0].T, atol=1e-6)
    assert shown[1].get_clim() == shown[2].get_clim()


@pytest.mark.parametrize(
    ("shape", "options", "views"),
    [
        ((5, 6), {}, lambda u: [u]),  # snapshots on a line, with time upward
        ((8, 6, 4), {}, lambda u: [u[0].T, u[4].T, u[7].T]),
        ((8, 6, 4), {"channel": [2, -1]}, lambda u: [u[2].T, u[7].T]),
        ((1, 6, 4, 3), {}, lambda u: [u[0, :, :, 1].T, u[0, :, 2].T, u[0, 3].T]),
        ((3, 6, 4, 3), {}, lambda u: [u[0, :, :, 1].T, u[1, :, :, 1].T, u[2, :, 2].T]),
        ((3, 6, 4, 3), {"channel": 1, "slice": ("x", 5)}, lambda u: [u[1, 5].T]),
        ((1, 6, 4, 3), {"slice": 2}, lambda u: [u[0, :, :, 2].T]),
        ((1, 6, 4, 3, 5), {"slice": (3, 0)}, lambda u: [u[0, :, :, 1, 0].T]),
    ],
)
def test_vectors_rollouts_and_slices_need_no_truth(shape, options, views):
    band = band_around(torch.rand(1, *shape))
    shown = images(plots.plot_band(band, **options), "Upper bound")
    for image, view in zip(shown, views(band.upper[0]), strict=True):
        np.testing.assert_array_equal(image, view)


def test_a_masked_one_sided_band_of_arrays_shows_its_finite_bound_inside_the_mask():
    u, mask = np.random.default_rng(0).random((1, 1, 6, 4)), np.arange(24).reshape(6, 4) > 6
    band = SimpleNamespace(prediction=u, center=u, lower=u - np.inf, upper=u + 0.5)
    figure = plots.plot_band(band, np.where(mask, u, -999), mask=mask, x=u[..., ::2, ::2])
    assert not panels(figure, "Lower bound")
    for title, values in {"Truth": u, "Upper bound": u + 0.5, "Distance to the upper bound": 0.5}.items():
        np.testing.assert_allclose(images(figure, title)[0].T, np.where(mask, values, np.nan).reshape(6, 4))


def test_a_line_is_drawn_in_the_order_of_its_points_and_an_infinite_bound_reaches_the_edge():
    band = band_around(torch.tensor([[[3.0, 1, 2]]]), below=torch.inf)
    axes = plots.plot_band(band, torch.tensor([[[3.0, 2, 0]]]), points=np.array([9, 5, 7])).axes[0]
    assert line(axes, "prediction").tolist() == [[5, 1], [7, 2], [9, 3]]
    assert line(axes, "outside the band").tolist() == [[5, 2]]
    heights = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == pytest.approx((axes.get_ylim()[0], 3.25))


@pytest.mark.parametrize(("sample", "rows"), [(None, [0, 1, 2]), (-1, [2])])
def test_quantities_get_an_interval_for_each_sample(sample, rows):
    band = band_around(torch.rand(3, 2))
    (axes,) = panels(plots.plot_band(band, sample=sample, output_names=["peak", "drag"]), "drag")
    expected = [[[row, band.lower[row, 1]], [row, band.upper[row, 1]]] for row in rows]
    np.testing.assert_allclose(axes.collections[0].get_segments(), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"points": SQUARE},
        {"points": SQUARE, "triangles": TRIANGLES},
        {"points": np.c_[SQUARE.T, np.zeros(5)], "triangles": torch.tensor(TRIANGLES.T)},
    ],
)
def test_meshes_and_point_clouds_show_each_value_and_mark_the_misses(options):
    band = band_around(torch.rand(1, 1, 5))
    figure = plots.plot_band(band, band.prediction + torch.tensor([0, 0, 1, 0, 0]), **options)
    np.testing.assert_array_equal(
        panels(figure, "Prediction")[0].collections[0].get_array(), band.center[0, 0]
    )
    assert panels(figure, "Error")[0].collections[1].get_offsets().tolist() == [[1, 1]]


def test_points_in_3d_are_drawn_as_a_surface_or_cut_by_a_plane():
    band, roof = band_around(torch.rand(1, 1, 5)), np.r_[SQUARE, [[0, 0, 0, 0, 1]]]
    (surface,) = panels(plots.plot_band(band, points=roof, triangles=TRIANGLES), "Prediction")
    np.testing.assert_allclose(surface.collections[0].get_array(), band.center[0, 0, TRIANGLES].mean(1), 1e-6)
    (cut,) = panels(plots.plot_band(band, points=roof, slice=("z", 0.1)), "Prediction")
    np.testing.assert_array_equal(cut.collections[0].get_offsets(), SQUARE.T[:4])


@pytest.mark.parametrize(("shape", "radius"), [((1, 1, 4, 4), 1), ((1, 1, 4, 1), torch.inf), ((1, 1), 0)])
def test_constant_values_and_names_that_look_like_broken_mathtext_are_drawn(shape, radius):
    ones, name = torch.ones(shape), r"$\nosuch{$"
    options = {"title": name, "input_names": [name], "output_names": [name], "x": ones, "residual": 0 * ones}
    figure = plots.plot_band(band_around(ones, radius, radius), ones, **options)
    assert plots.png(figure).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ((5,), {"sample": 2}, "sample must lie between 0 and 1"),
        ((5,), {"channel": 1}, "channel must lie between 0 and 0"),
        ((5,), {"y": torch.ones(2, 5)}, r"y must have the band's shape \(2, 1, 5\)"),
        ((5,), {"output_names": ["a", "b"]}, "output_names must hold 1"),
        ((5, 4), {"slice": 1}, "this one is 2D"),
        ((5, 4), {"x": torch.ones(2, 3)}, "x must have"),
        ((5, 4, 3), {"slice": ("t", 1)}, "expected a slice such as"),
        ((5, 4, 3), {"slice": ("y", 4)}, "slice along y must lie between 0 and 3"),
        ((5,), {"points": SQUARE[:, :4]}, "each of the sample's 5 points"),
        ((5,), {"triangles": TRIANGLES}, "points, and triangles with them"),
        ((5,), {"points": SQUARE, "triangles": TRIANGLES + 1}, "from 0 to 4"),
    ],
)
def test_bad_choices_are_named(grid, options, message):
    with pytest.raises(ValueError, match=message):
        plots.plot_band(band_around(torch.ones(2, 1, *grid)), **options)


@pytest.mark.parametrize(("shape", "word"), [((1, 2), "quantity"), ((1, 2, 7), "channel")])
def test_the_diagnostics_of_a_one_sided_band_without_a_common_grid(shape, word):
    by_sample, truth = torch.tensor([[1.0, 0.5], [0.5, 0.5]]), torch.rand(shape)
    metrics = SimpleNamespace(
        field_coverage=by_sample, coverage=0.6, coverage_error=0.1, simultaneous_coverage=0
    )
    example = band_around(truth, below=torch.inf), truth
    figure = plots.diagnostics_figure(
        SimpleNamespace(levels={0.1: metrics}, residual=None, coverage_map=None, example=example)
    )
    assert panels(figure, f"Coverage of each {word}")[0].lines[0].get_ydata().tolist() == [0.75, 0.5]
    assert np.isfinite(panels(figure, "A typical band")[0].get_ylim()).all()
