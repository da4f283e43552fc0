import numpy as np
import pytest
import torch

from picp_fast import plots
from picp_fast.conformal import Band


def draw(x, y, prediction, residual, radius, name="k"):
    names = {"input_names": [name] * x.shape[1], "output_names": [name] * y.shape[1]}
    band = Band(prediction, prediction, prediction - radius, prediction + radius)
    return plots.band_figure(x, y, band, residual, title=name, log_inputs=[0], **names)


def test_each_panel_shows_its_field_with_the_first_axis_across():
    x, y, prediction, residual, radius = torch.rand(5, 1, 1, 6, 4) + 0.1
    images = [axes.images[0] for axes in draw(x, y, prediction, residual, radius).axes if axes.images]
    for image, field in zip(images, (x, y, prediction, prediction - y, residual, 2 * radius), strict=True):
        np.testing.assert_allclose(image.get_array(), field[0, 0].T, atol=1e-6)
    assert images[1].get_clim() == images[2].get_clim()


@pytest.mark.parametrize(
    ("shape", "views"),
    [
        ((5, 6), lambda y: [y]),  # snapshots on a line, with time upward
        ((2, 6, 4), lambda y: [y[0].T, y[1].T]),
        ((8, 6, 4), lambda y: [y[0].T, y[4].T, y[7].T]),
        ((1, 6, 4, 3), lambda y: [y[0, :, :, 1].T, y[0, :, 2].T, y[0, 3].T]),
        ((3, 6, 4, 3), lambda y: [y[0, :, :, 1].T, y[1, :, :, 1].T, y[2, :, 2].T]),
    ],
)
def test_vectors_rollouts_and_slices(shape, views):
    y, prediction, residual, radius = torch.rand(4, 1, *shape) + 0.1
    figure = draw(y[:, :1], y, prediction, residual, radius)
    shown = [axes.images[0].get_array() for axes in figure.axes if axes.get_title().startswith("Truth")]
    for image, view in zip(shown, views(y[0]), strict=True):
        np.testing.assert_array_equal(image, view)


@pytest.mark.filterwarnings("error")
def test_constant_fields_and_names_that_look_like_broken_mathtext_are_drawn():
    ones = torch.ones(1, 1, 4, 4)
    assert plots.png(draw(ones, ones, ones, 0 * ones, ones, name=r"$\nosuch{$")).startswith(b"\x89PNG")
