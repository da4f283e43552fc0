import copy
from pathlib import Path

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import picp_fast as pf
from bench import peers
from tests.nn.support import gradients, small_fno
from tests.support import relative_error

COARSE, FINE = torch.randn(2, 2, 8, 12), torch.randn(2, 2, 32, 24)


def by_hand(model, padding):
    twin = small_fno(padding=padding)
    twin.load_state_dict(dict(model.named_parameters()))
    return twin


def trained():
    model = small_fno(padding=3)
    gradients(model, COARSE)
    return model


def test_a_fraction_pads_each_grid_by_that_share():
    model = small_fno(padding=0.125)
    for size, points in (16, 2), (33, 4), (64, 8):
        classic, x = peers.ClassicFNO(model), torch.randn(1, 2, size, size)
        classic.padding = points
        assert relative_error(model(x), classic(x)) < 1e-5


def test_a_model_trained_on_32_points_holds_on_128():
    """Integration, which no periodic model can do. With 8 points on both grids the error is 30% or more."""

    def samples(size):
        t, k = torch.arange(size) / size, torch.arange(1, 4)[:, None] * 2.0
        a = torch.randn(64, 1, 3, generator=torch.Generator().manual_seed(1))
        return a @ torch.cos(k * t), a @ (torch.sin(k * t) / k)

    model, (x, y) = pf.FNO(1, 1, 8, width=8, layers=2, padding=8), samples(32)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    for step in range(250):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 250)
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
    x, y = samples(128)
    assert relative_error(model(x), y) < 0.08
    model.padding = 8 / 128
    assert relative_error(model(x), y) > 0.2


def test_points_are_the_training_grids_whatever_ran_before():
    model = small_fno(padding=3)
    with torch.no_grad():
        model(FINE)
    gradients(model, COARSE)
    for x in COARSE, FINE:
        assert torch.equal(model(x), by_hand(model, (3 / 8, 3 / 12))(x))


@pytest.mark.parametrize("padding", [3, 12, (3 / 8, 3 / 12)], ids=["same", "scaled by hand", "fractions"])
def test_the_training_grid_travels_with_the_weights(padding):
    model = torch.nn.Sequential(trained())
    other = torch.nn.Sequential(small_fno(padding=padding))
    other.load_state_dict(
        {
            name: tensor.half().float() if "extra" in name else tensor
            for name, tensor in model.state_dict().items()
        }
    )
    assert torch.equal(other(FINE), model(FINE))


def test_a_partial_state_leaves_the_grid():
    model = trained()
    expected = model(FINE)
    model.load_state_dict({"lift.bias": model.lift.bias}, strict=False)
    assert torch.equal(model(FINE), expected)


def test_an_average_of_weights_learns_the_grid_with_its_model():
    model = small_fno(padding=3)
    average, keys = AveragedModel(model), list(model.state_dict())
    gradients(model, COARSE)
    average.update_parameters(model)
    with torch.no_grad():
        assert torch.equal(average(FINE), model(FINE))
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize("form", ["pickle", "state_dict", "saved again"])
def test_weights_of_the_first_release_are_right_on_their_grid_and_ask_for_it(form):
    with pytest.warns(UserWarning, match="do not record the grid"):
        stored = torch.load(Path(__file__).parent / "stored" / "padded-0.1.pt", weights_only=False)
    model, x = stored["model"], stored["x"]
    for _ in range(["pickle", "state_dict", "saved again"].index(form)):
        state, model = model.state_dict(), pf.FNO(**model.config)
        assert state.keys() == dict(model.named_parameters()).keys()
        with pytest.warns(UserWarning, match=r"model\.padding = 2 / n"):
            model.load_state_dict(state)
    assert relative_error(model(x), stored["y"]) < 1e-6
    fine = torch.randn(1, 1, 16, 12)
    with pytest.raises(ValueError, match=r"ran on \(8, 6\) and now on \(16, 12\)"):
        copy.deepcopy(model)(fine)
    model.padding = (2 / 8, 2 / 6)
    assert relative_error(model(x), stored["y"]) < 1e-6
    assert model(fine).shape == fine.shape
