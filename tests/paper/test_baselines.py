from dataclasses import replace

import pytest
import torch

from bench.paper import ARCHITECTURES, PRESETS
from bench.paper.folder import Folder
from bench.paper.solvers import cole_hopf_by_fft


def reach(model, size):
    """The points on which the middle of the output depends."""
    x = torch.randn(1, 1, size, size, dtype=torch.float64, requires_grad=True)
    model.double()(x)[0, 0, size // 2, size // 2].backward()
    return x.grad[0, 0] != 0


@pytest.mark.parametrize(("dilations", "across"), [([1, 1], 9), ([1, 2], 13)])
def test_the_cnn_sees_a_square(dilations, across):
    assert reach(ARCHITECTURES["cnn"](1, 1, (16, 16), 4, dilations), 16).sum() == across**2


def test_a_message_moves_one_edge_in_a_step():
    distance = (torch.arange(9) - 4).abs()
    model = ARCHITECTURES["meshgraphnet"](1, 1, (9, 9), width=8, steps=3)
    assert torch.equal(reach(model, 9), distance[:, None] + distance <= 3)


def test_deeponet_s_fields_lie_in_the_span_of_its_trunk():
    model = ARCHITECTURES["deeponet"](1, 1, (16, 16), width=4, basis=3).double()
    fields = model(torch.randn(10, 1, 16, 16, dtype=torch.float64))
    assert torch.linalg.matrix_rank(fields.flatten(1)) == 3


def test_cole_hopf_by_fft_is_right_at_high_viscosity_only(tmp_path):
    folder = Folder(tmp_path, torch.device("cpu"))
    few = {"resolution": 64, "test_fields": 15, "calibration_fields": 0}
    smooth, shock = (
        cole_hopf_by_fft(folder, replace(PRESETS["smoke"].main_job(f"burgers-{regime}"), **few))
        for regime in ("smooth", "shock")
    )
    assert smooth["median_error"] < 1e-5
    assert shock["median_error"] > 1
