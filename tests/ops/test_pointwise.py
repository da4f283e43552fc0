import math
import random
from functools import partial

import pytest
import torch
from torch.nn import functional

from picp_fast.ops import linear, mlp
from tests.ops.support import layer
from tests.support import assert_matches_reference, relative_error


def random_field(rng, channels):
    grid = rng.choice([(1,), (15,), (257,), (700,), (5, 13), (16, 16), (3, 7, 11)])
    return torch.randn(rng.choice([1, 2, 3]), channels, *grid)


def test_reference_is_a_pair_of_convolutions():
    x, w1, b1, w2, b2 = (t.double() for t in (torch.randn(2, 3, 4, 5), *layer(3, 7), *layer(7, 2)))
    hidden = functional.conv2d(x, w1[..., None, None], b1)
    assert relative_error(linear(x, w1, b1), hidden) < 1e-14
    expected = functional.conv2d(functional.gelu(hidden), w2[..., None, None], b2)
    assert relative_error(mlp(x, w1, b1, w2, b2), expected) < 1e-14
    gated = mlp(x, w1, b1, w2, b2, x[:, :2], b2, gelu=True)
    assert relative_error(gated, functional.gelu(expected + b2[:, None, None] * x[:, :2])) < 1e-14


@pytest.mark.parametrize("seed", range(12))
def test_linear_matches_reference(device, seed):
    rng = random.Random(seed)
    inputs, outputs = (rng.choice([1, 3, 4, 13, 32, 70, 300]) for _ in range(2))
    assert_matches_reference(
        linear, [random_field(rng, inputs), *layer(inputs, outputs)[: 1 + seed % 2]], device
    )


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("inputs", "hidden", "outputs"),
    [
        (1, 1, 1),
        (32, 128, 1),
        (20, 128, 3),
        (3, 64, 32),
        (7, 45, 5),
        (64, 130, 2),
        (50, 20, 60),
        (130, 9, 2),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_mlp_matches_reference(device, inputs, hidden, outputs, seed):
    x = random_field(random.Random(f"{inputs} {seed}"), inputs)
    # With one channel a gradient is a single sum. Centred terms can cancel past what float32 resolves.
    tensors = [x, *layer(inputs, hidden), *layer(hidden, outputs)]
    assert_matches_reference(mlp, tensors, device, cotangent_mean=1 if hidden == 1 else 0)


@pytest.mark.gpu
@pytest.mark.parametrize("inputs", [2, 32, 64])
@pytest.mark.parametrize("hidden", [16, 32, 128])
@pytest.mark.parametrize("outputs", [1, 16, 32, 64])
def test_each_tile_of_the_mlp_runs_on_the_card(inputs, hidden, outputs):
    """The interpreter cannot show a fault of the assembler, as ptxas 12.8 had at 2, 128 and 64 channels."""
    tensors = [torch.randn(40, inputs, 1024), *layer(inputs, hidden), *layer(hidden, outputs)]
    assert_matches_reference(mlp, tensors, torch.device("cuda"))


@pytest.mark.parametrize(("inputs", "hidden", "outputs"), [(32, 16, 32), (5, 70, 9), (3, 4, 2), (70, 8, 70)])
@pytest.mark.parametrize("gelu", [False, True])
def test_mlp_with_residual_matches_reference(device, inputs, hidden, outputs, gelu):
    x = random_field(random.Random(inputs), inputs)
    residual = [torch.randn(len(x), outputs, *x.shape[2:]), torch.randn(outputs)]
    tensors = [x, *layer(inputs, hidden), *layer(hidden, outputs), *residual]
    assert_matches_reference(partial(mlp, gelu=gelu), tensors, device)


def test_gelu_and_its_slope_at_every_point(device):
    extremes = torch.tensor([-1e30, -100, -0.0, 1e-20, 100, 1e30])
    z = torch.cat([torch.linspace(-9, 9, 3001), extremes]).view(1, 1, -1).to(device).requires_grad_()
    one, zero = torch.ones(1, 1, device=device), torch.zeros(1, device=device)
    value = mlp(z, one, zero, one, zero)
    (slope,) = torch.autograd.grad(value.sum(), z)
    exact = z.detach().double()
    below = torch.special.ndtr(exact)
    density = torch.exp(-exact.square() / 2) / math.sqrt(2 * math.pi)
    assert ((value - exact * below).abs() <= 5e-7 * exact.abs()).all()
    assert (slope - (below + exact * density)).abs().max() < 1e-6


def test_sums_over_millions_of_points_keep_their_digits():
    x = 1 + torch.rand(1, 2, 1 << 23)
    weight, bias = (t.requires_grad_() for t in layer(2, 1))
    linear(x, weight, bias).backward(torch.full((1, 1, 1 << 23), 0.1))
    assert relative_error(weight.grad, 0.1 * x.double().sum(2)) < 1e-6
    assert relative_error(bias.grad, torch.tensor([0.1 * (1 << 23)])) < 1e-6


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_thread_count(set_threads, threads):
    set_threads(threads)
    tensors = [
        torch.randn(1, 20, 30_000),
        *layer(20, 16),
        *layer(16, 5),
        torch.randn(1, 5, 30_000),
        torch.randn(5),
    ]
    assert_matches_reference(partial(mlp, gelu=True), tensors, "cpu")


def test_bad_layers_name_what_was_expected():
    x = torch.ones(1, 3, 8)
    with pytest.raises(ValueError, match=r"\(batch, 4, \*grid\)"):
        linear(x, *layer(4, 2))
    with pytest.raises(ValueError, match=r"\(outputs, inputs\)"):
        linear(x, torch.ones(2, 3, 1))
    with pytest.raises(ValueError, match=r"second weight of shape \(2, 5\)"):
        mlp(x, *layer(3, 5), *layer(6, 2))


def test_registration():
    x, *parameters = (t.requires_grad_() for t in (torch.randn(2, 3, 9), *layer(3, 5), *layer(5, 2)))
    residual = torch.randn(2, 2, 9, requires_grad=True), parameters[3], 3, 4
    for op, rest in (
        (torch.ops.picp_fast.linear, parameters[:2]),
        (torch.ops.picp_fast.mlp.activated, [*parameters, *residual]),
    ):
        assert set(torch.library.opcheck(op, (x, *rest, True, "cpu")).values()) == {"SUCCESS"}
