import numpy as np
import pytest
import torch

from picp_fast import plots
from picp_fast.conformal import Band


def draw(x, y, prediction, residual, radius, name="k"):
    band = Band(prediction, prediction, prediction - radius, prediction + radius)
    return plots.band_figure(
        x, y, band, residual, title=name, input_name=name, output_name=name, log_input=True
    )


def test_each_panel_shows_its_field_with_the_first_axis_across():
    x, y, prediction, residual, radius = torch.rand(5, 1, 1, 6, 4) + 0.1
    images = [axes.images[0] for axes in draw(x, y, prediction, residual, radius).axes if axes.images]
    for image, field in zip(images, (x, y, prediction, prediction - y, residual, 2 * radius), strict=True):
        np.testing.assert_allclose(image.get_array(), field[0, 0].T, atol=1e-6)
    assert images[1].get_clim() == images[2].get_clim()


@pytest.mark.filterwarnings("error")
def test_constant_fields_and_names_that_look_like_broken_mathtext_are_drawn():
    ones = torch.ones(1, 1, 4, 4)
    assert plots.png(draw(ones, ones, ones, 0 * ones, ones, name=r"$\nosuch{$")).startswith(b"\x89PNG")
