import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import picp_fast as pf
from tests.support import relative_error
from tests.training.support import train


@pytest.mark.parametrize(
    "loss",
    [nn.L1Loss(), nn.L1Loss(reduction="none"), lambda prediction, y: (prediction - y).abs().mean((1, 2))],
)
def test_a_loss_of_the_users_is_the_one_minimised(loss):
    y = torch.tensor([0.0, 0, 1, 1, 1, 9, 30]).view(7, 1, 1)  # a zero has no relative error, and needs none
    options = {"epochs": 150, "batch_size": 7, "learning_rate": 0.05, "weight_decay": 0}
    surrogate = train(nn.Conv1d(1, 1, 1), torch.ones_like(y), y, loss=loss, **options)
    assert surrogate(torch.ones(1, 1, 1)).item() == pytest.approx(1, abs=0.05)
    assert surrogate.history.losses[-1] == pytest.approx(39 / 7, rel=0.01)


def test_the_residual_as_a_loss_lowers_the_residual_on_new_samples():
    physics, x = (
        pf.Diffusion(pf.Channel(0), 1.0),
        functional.interpolate(torch.rand(24, 1, 3, 3) + 0.5, 12, mode="bicubic"),
    )
    y, model = physics.solve(x), pf.FNO(1, 1, (4, 4), width=8, layers=2)
    options = {"epochs": 25, "batch_size": 8, "learning_rate": 0.02, "physics_weight": 3}
    plain, informed = (
        physics(x[16:], train(copy.deepcopy(model), x[:16], y[:16], physics=given, **options)(x[16:])).norm()
        for given in (None, physics)
    )
    assert informed < 0.8 * plain


@pytest.mark.parametrize(("loss", "quantiles"), [(None, None), (None, (0.1, 0.5, 0.9)), (nn.L1Loss(), None)])
def test_its_weight_does_not_depend_on_the_units_of_y_or_of_any_equation(data, loss, quantiles):
    x, y = data[0].double(), data[0].double().cumsum(2)
    model = nn.Conv2d(2, 6 if quantiles else 2, 1).double()

    def trained(unit, equation_units, **options):
        def physics(x, u):
            return (u.diff(dim=2) / unit - x[:, :, 1:]) * torch.tensor(equation_units).view(2, 1, 1)

        options |= {"loss": loss, "quantiles": quantiles, "weight_decay": 0, "learning_rate": 0.05}
        return train(copy.deepcopy(model), x, y * unit, physics=physics, **options)(x) / unit

    expected = trained(1, [1, 1])
    assert relative_error(trained(1e6, [1e-20, 1e12]), expected) < 1e-6
    assert relative_error(trained(1, [1, 1], physics_weight=0), expected) > 1e-3


@pytest.mark.parametrize("quantiles", [None, (0.1, 0.5, 0.9)])
def test_a_point_of_weight_two_counts_as_two_points(data, quantiles):
    x, y = (samples[:, :, 0].double() for samples in data)
    model = pf.Surrogate(nn.Conv1d(2, 3 if quantiles else 1, 1).double(), quantiles=quantiles)
    items = [
        {"x": a, "y": b, "point_weights": torch.tensor([2, 1, 0, 1, 1])} for a, b in zip(x, y, strict=True)
    ]
    expected = train(copy.deepcopy(model), x[..., [0, 0, 1, 3, 4]], y[..., [0, 0, 1, 3, 4]])
    assert relative_error(train(model, items, None)(x), expected(x)) < 1e-10
