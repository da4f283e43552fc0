"""Inputs on a coarser grid, and samples that differ in size."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import picp_fast as pf
from picp_fast.training import relative_l2
from tests.support import relative_error
from tests.training.support import stop_after, train


@pytest.mark.parametrize(("layout", "size"), [("cell", (12, 10)), ("node", (10, 9))])
def test_resample_agrees_with_torchs_interpolation(layout, size):
    x = torch.rand(2, 3, 4, 5)
    expected = functional.interpolate(x, size, mode="bilinear", align_corners=layout == "node")
    assert relative_error(pf.Resample([3, 2], layout).encode(x), expected) < 1e-6


def test_by_default_the_coarse_points_are_among_the_fine_ones_on_any_number_of_axes():
    x = torch.rand(1, 1, 2, 3, 1, 2)
    assert torch.equal(pf.Resample(2).encode(x)[:, :, ::2, ::2, ::2, ::2], x)


@pytest.mark.parametrize(
    ("fine", "other", "expected"), [((8, 12), (6, 4), (12, 8)), ((9, 13), (3, 9), (5, 17))]
)
def test_coarse_inputs_are_not_tied_to_the_training_grid(tmp_path, fine, other, expected):
    y = torch.rand(5, 1, *fine)
    surrogate = train(pf.FNO(1, 1, (3, 3), width=4, layers=1), y[..., ::2, ::2], y, epochs=1)
    surrogate.save(tmp_path / "model")
    x = torch.rand(2, 1, *other)
    assert surrogate(x).shape[2:] == expected
    assert torch.equal(pf.Surrogate.load(tmp_path / "model")(x), surrogate(x))


def test_a_model_of_one_fixed_size_learns_from_coarse_inputs_and_resumes(tmp_path):
    def fixed():
        model = nn.Sequential(nn.Flatten(), nn.Linear(7, 7), nn.Unflatten(1, (7, 1)))
        return pf.Surrogate(model, pf.ChannelsLast(), pf.ChannelsLast())

    x = torch.randn(20, 1, 3)
    y = functional.interpolate(x, 7, mode="linear", align_corners=True).flip(2)
    options = {"epochs": 25, "learning_rate": 0.05, "checkpoint": tmp_path / "state", "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        train(fixed(), x, y, on_epoch=stop_after(2), **options)
    assert relative_error(train(fixed(), x, y, **options)(x), y) < 0.02


def test_a_model_that_refines_the_grid_itself_is_left_to_it():
    x = torch.rand(5, 1, 4)
    assert train(nn.ConvTranspose1d(1, 1, 2, 2), x, x.repeat_interleave(2, 2))(x).shape == (5, 1, 8)


class OnGraph(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv1d(2, 1, 1)

    def forward(self, x):
        return self.mix(torch.cat([x["values"], x["values"].gather(2, x["neighbour"])], 1))


def test_samples_of_differing_size_with_several_inputs_agree_with_a_plain_loop():
    inputs = [
        {"values": torch.rand(1, n).double(), "neighbour": torch.randperm(n)[None]} for n in (5, 9, 5, 30)
    ]
    items = [(x, 100 + x["values"].cumsum(1)) for x in inputs]
    model, all_y = OnGraph().double(), torch.cat([y for _, y in items], 1)
    optimizer = torch.optim.Adam((plain := copy.deepcopy(model)).parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)

    def predict(x):
        return plain({name: part[None] for name, part in x.items()}) * all_y.std(correction=0) + all_y.mean()

    for _ in range(4):
        optimizer.zero_grad()
        torch.cat([relative_l2(predict(x), y[None]) for x, y in items]).mean().backward()
        optimizer.step()
        schedule.step()
    surrogate = train(model, items, None, learning_rate=0.1, weight_decay=0)
    arrays = {name: part[None].numpy() for name, part in inputs[3].items()}
    assert relative_error(surrogate(arrays), predict(inputs[3])) < 1e-10


def test_an_input_without_a_sample_axis_is_shared_by_the_samples():
    class OnOneGraph(OnGraph):
        def forward(self, x):
            return super().forward(x | {"neighbour": x["neighbour"].expand_as(x["values"])})

    values, neighbour, model = torch.rand(7, 1, 9), torch.randperm(9), OnOneGraph()
    shared, repeated = (
        train(copy.deepcopy(model), {"values": values, "neighbour": given}, values.cumsum(2)).history
        for given in (neighbour, neighbour.expand_as(values))
    )
    assert shared == repeated
