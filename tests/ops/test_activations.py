"""Each activation that the layers fuse, against torch's own in float64."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from picp_fast.ops import linear, mlp, spectral_conv
from tests.ops.support import layer, operands
from tests.support import assert_matches_reference, on_reference, relative_error

FUNCTIONS = {"gelu": functional.gelu, "relu": functional.relu, "silu": functional.silu, "tanh": torch.tanh}
BESIDES_GELU = pytest.mark.parametrize("name", ["relu", "silu", "tanh"])
PAIRS = pytest.mark.parametrize(("hidden", "last"), [("relu", "silu"), ("silu", "tanh"), ("tanh", "relu")])


def mlp_operands(inputs, hidden, outputs):
    x, residual = torch.randn(2, inputs, 37), torch.randn(2, outputs, 37)
    return [x, *layer(inputs, hidden), *layer(hidden, outputs), residual, torch.randn(outputs)]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_references_apply_torchs_function(name):
    function, block = FUNCTIONS[name], [t.double() for t in operands(2, 3, 2, (6, 7), (4, 3), block=True)]
    assert torch.equal(spectral_conv(*block, activation=name), function(spectral_conv(*block)))
    x, w1, b1, w2, b2, residual, gate = tensors = [t.double() for t in mlp_operands(3, 5, 2)]
    z = linear(function(linear(x, w1, b1)), w2, b2) + gate[:, None] * residual
    assert relative_error(mlp(*tensors, hidden_activation=name, activation="tanh"), z.tanh()) < 1e-14


@BESIDES_GELU
@pytest.mark.parametrize(
    ("grid", "modes"),
    [((6, 19), (4, 3)), ((700,), (12,)), ((210,), (100,)), ((3, 2, 2, 4), (2, 2, 2, 2))],
    ids=["tables", "long line", "fft", "four axes"],
)
def test_block_matches_reference(device, name, grid, modes):
    tensors = operands(1, 2, 3, grid, modes, block=True)
    assert_matches_reference(partial(spectral_conv, activation=name), tensors, device)


@PAIRS
@pytest.mark.parametrize("widths", [(3, 20, 2), (5, 70, 9)], ids=["few outputs", "two hidden tiles"])
def test_mlp_matches_reference(device, hidden, last, widths):
    function = partial(mlp, hidden_activation=hidden, activation=last)
    assert_matches_reference(function, mlp_operands(*widths), device)


@BESIDES_GELU
def test_value_and_slope_at_every_point(device, name):
    extremes = torch.tensor([-1e30, -100, -0.0, 1e-20, -1e-6, 100, 1e30, torch.nan])
    z = torch.cat([torch.linspace(-9, 9, 601), extremes]).view(1, 1, -1)
    one, zero = torch.ones(1, 1, device=device), torch.zeros(1, device=device)
    ours, exact = z.to(device, copy=True).requires_grad_(), z.double().requires_grad_()
    actual, expected = mlp(ours, one, zero, one, zero, hidden_activation=name), FUNCTIONS[name](exact)
    close = partial(torch.testing.assert_close, equal_nan=True, check_dtype=False, check_device=False)
    close(actual, expected, rtol=2e-6, atol=1e-30)
    close(*torch.autograd.grad(actual.sum() + expected.sum(), [ours, exact]), rtol=0, atol=1e-6)


@PAIRS
def test_second_derivatives(device, hidden, last):
    def slope(x, weight, skip, bias, *layers):
        h = spectral_conv(x, weight, skip, bias, activation=hidden)
        y = mlp(h, *layers, x, bias, hidden_activation=hidden, activation=last)
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]

    tensors = [*operands(1, 2, 2, (9,), (3,), block=True), *layer(2, 4), *layer(4, 2)]
    assert_matches_reference(slope, tensors, device)


def test_the_released_schemas_mean_gelu():
    block, tensors = operands(2, 3, 2, (6, 7), (4, 3), block=True), mlp_operands(3, 5, 2)
    for gelu in False, True:
        y = torch.ops.picp_fast.spectral_conv.default(*block, (6, 7), gelu, [], False, "cpu")[0]
        assert relative_error(y, on_reference(spectral_conv, *block, gelu=gelu)) < 1e-5
        y = torch.ops.picp_fast.mlp.default(*tensors, gelu, False, "cpu")[0]
        assert relative_error(y, on_reference(mlp, *tensors, gelu=gelu)) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "elu"}, "unknown activation 'elu'.*'silu'"),
        ({"activation": torch.relu}, "unknown activation"),
        ({"activation": "relu", "gelu": True}, "one activation"),
        ({"hidden_activation": None}, "a hidden activation"),
    ],
)
def test_bad_activations_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        mlp(*mlp_operands(3, 5, 2), **options)
