"""Layers in no known layout: their two transforms are found in the trace, and the rest stays."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import picp_fast as pf
from bench import designs
from bench.layers import Shape
from tests.adapters.support import assert_all_replaced, assert_same, entry, ran_fft, sample
from tests.support import relative_error

FLAT = Shape(2, 4, (10, 9), 3)
DESIGNS = {
    "factorized": (
        designs.Factorized,
        Shape(2, 4, (8, 9, 8), 4),  # enough lines for both forms of the product
        "2 x linear, 6 x analysis, 6 x mix, 6 x synthesis, 2 x mlp + residual",
    ),
    "conditioned": (designs.Conditioned, FLAT, "2 x analysis, 4 x mix, 2 x synthesis + skip + gelu"),
    "multi-variable": (designs.multi_variable, Shape(2, 4, (3, 8, 7), 2), "2 x analysis, 2 x mix"),
    "centred": (designs.Centred, FLAT, "2 x mix, synthesis + skip + gelu, synthesis + skip"),
    "DPOT": (designs.DPOT, Shape(2, 8, (10, 9), 4), "2 x analysis, 2 x synthesis, 2 x mlp + residual"),
    "U-FNO": (designs.UFNO, Shape(2, 4, (6, 4, 8), 2), "spectral + skip + relu, spectral + skip, mlp"),
}


def built(name):
    build, shape, _ = DESIGNS[name]
    return build(shape, layers=2), torch.randn(shape.batch, 1, *shape.grid)


@pytest.mark.parametrize("name", DESIGNS)
def test_a_design_runs_on_our_kernels(name):
    model, x = built(name)
    fast = pf.accelerate(model, strict=True)
    assert_same(fast, model, x)
    assert_all_replaced(fast)
    assert DESIGNS[name][2] in str(pf.acceleration_report(fast))
    assert not ran_fft(lambda: fast(x).sum().backward())
    with torch.no_grad():
        for _ in range(3):  # the last call replays a plan
            x = torch.randn_like(x)
            assert relative_error(fast(x), model(x)) < 1e-5


def test_on_each_backend(device):
    model = designs.Conditioned(Shape(1, 2, (6, 5), 2), layers=1).to(device)
    assert_same(pf.accelerate(model, strict=True), model, torch.randn(2, 1, 6, 5, device=device))


@pytest.mark.parametrize("name", ["factorized", "conditioned"])
def test_second_derivatives_and_float64(name):
    def second(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
        gradients = torch.autograd.grad(slope.square().sum(), model.parameters(), materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    model, x = built(name)
    fast = pf.accelerate(model, strict=True)
    assert relative_error(second(fast, x), second(model, x)) < 1e-5
    assert relative_error(fast.double()(x.double()), model(x.double())) < 1e-12


class Custom(nn.Module):
    """A layer whose code is `function(x, weight, irfftn)`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(()))

    def forward(self, x):
        return self.function(x, self.weight, torch.fft.irfftn)


def random_move(rng, axes):
    """An operation that only moves values along one of these axes, and keeps their number."""
    axis, kind, a, b = rng.choice(axes), rng.randrange(9), rng.randint(0, 3), rng.randint(1, 3)

    def move(t):
        n, before = t.shape[axis], (slice(None),) * axis
        start, count = min(a, n - 1), min(b, n - min(a, n - 1))
        if kind < 3:
            return (torch.fft.fftshift, torch.fft.ifftshift, lambda t, axis: t.roll(a - b, axis))[kind](
                t, axis
            )
        if kind == 3:
            return functional.pad(t, [0, 0] * (t.ndim - 1 - axis) + [a - 1, 1 - a]) if n > 2 else t
        if kind == 4:
            return torch.cat(
                [t.narrow(axis, start, n - start), torch.zeros_like(t[(*before, slice(start))])], axis
            )
        if kind == 5:
            return (
                torch.complex(t.imag, -t.real) if a % 2 else torch.view_as_complex(torch.view_as_real(t) / 2)
            )
        if kind == 6:
            return t.transpose(0, axis).conj().unsqueeze(1).squeeze(1).transpose(0, axis)
        out = t.clone() if kind == 7 else t.new_zeros(t.shape)
        out[(*before, slice(-count, None))] = t[(*before, slice(count))] * 2 if a else 0
        out[(*before, slice(start, start + count))] += t[(*before, slice(-count, None))]
        out[(*before, -1)] *= 3
        return out

    return move


def random_layer(seed):
    """Any FFT, moves, a product on some modes, moves, and an inverse FFT onto any grid."""
    rng = random.Random(seed)
    shape = [rng.randint(2, 7) for _ in range(rng.randint(2, 4))] + [rng.choice([3, 9])]
    axes = rng.sample(range(len(shape)), rng.randint(1, min(3, len(shape))))
    norms, real = rng.choices([None, "ortho", "forward"], k=2), rng.random() < 0.6
    moves = [[random_move(rng, range(len(shape))) for _ in range(rng.randint(0, 3))] for _ in range(2)]
    corners = [
        [rng.choice([slice(1), slice(2), slice(-2, None), slice(1, 3)]) for _ in axes] for _ in range(2)
    ]
    grid = [shape[axis] + rng.choice([0, 0, -1, 3]) for axis in axes]
    complex_input = not real and rng.random() < 0.5

    def function(x, weight, _):
        x = torch.complex(x, x.flip(0)) if complex_input else x
        spectrum = (torch.fft.rfftn if real else torch.fft.fftn)(x, dim=axes, norm=norms[0])
        for move in moves[0]:
            spectrum = move(spectrum)
        out = torch.zeros(spectrum.shape, dtype=spectrum.dtype)
        for corner in corners:  # they may overlap
            index = tuple(corner[axes.index(axis)] if axis in axes else slice(None) for axis in range(x.ndim))
            out[index] = spectrum[index] * (weight + 0.5j) + 1
        for move in moves[1]:
            out = move(out)
        y = (torch.fft.irfftn if real else torch.fft.ifftn)(out, grid, axes, norms[1])
        return (y if real else y.real + 2 * y.imag) + weight * x.abs().mean()

    return Custom(function), torch.randn(shape)


@pytest.mark.parametrize("seed", range(40))
def test_random_layers(seed):
    layer, x = random_layer(seed)
    fast = pf.accelerate(layer, strict=True)
    assert_same(fast, layer, x)
    assert not ran_fft(lambda: fast(x))


def low_pass_in_place(x, weight, irfftn):
    spectrum = torch.fft.rfft(x)
    spectrum[..., 3:] = 0
    return weight * irfftn(spectrum, dim=[-1])


def through_a_view_made_earlier(x, weight, irfftn):
    spectrum = torch.fft.rfft(x)[..., :4].clone()
    low = spectrum[..., :2]
    spectrum[..., 1] *= weight
    return irfftn(low, [300], [-1])


def filled_and_then_detached(x, weight, irfftn):
    spectrum = torch.zeros(2, 4, 151, dtype=torch.cfloat)
    spectrum[..., :4] = torch.fft.rfft(x)[..., :4] * weight
    return irfftn(spectrum[..., :4] + spectrum.detach()[..., :4], [300], [-1])


@pytest.mark.parametrize(
    "function", [low_pass_in_place, through_a_view_made_earlier, filled_and_then_detached]
)
def test_spectra_that_change_in_place(function):
    layer, x = Custom(function), sample(2, (300,))
    fast = pf.accelerate(layer, strict=True)
    assert_same(fast, layer, x)
    assert not ran_fft(lambda: fast(x))


def returns_a_copy(x, weight, irfftn):
    copy = torch.zeros(3, *x.shape[1:])
    copy[:2] = x
    return low_pass_in_place(x, weight, irfftn), copy[:2]


def changes_its_input(x, weight, irfftn):
    x[..., 0] = 0
    return low_pass_in_place(x, weight, irfftn)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w, irfftn: irfftn(torch.fft.rfft(x).tanh() * w, dim=[-1]), "keeps too many modes"),
        (lambda x, w, _: torch.fft.ifft(torch.fft.fft(x[..., :64]) * w), "keeps too many modes"),
        (changes_its_input, "changes a shared tensor in place"),
        (returns_a_copy, "returns a copy"),
    ],
)
def test_a_layer_that_is_left_says_why(function, reason):
    with pytest.raises(RuntimeError, match=reason):
        pf.accelerate(Custom(function), strict=True, example=sample(2, (300,)))


def test_a_module_that_only_names_an_fft_is_no_obstacle():
    model, x = built("conditioned")
    model.stack.skips[0] = nn.Sequential(nn.Conv2d(4, 4, 1), Custom(lambda x, weight, _: x * weight))
    fast = pf.accelerate(model, strict=True, example=x)
    assert_same(fast, model, x)
    assert entry(fast, "stack").replaced
    assert not entry(fast, "stack.skips.0.1").spectral


def test_autocast_hooks_and_exports_get_the_layers_own_code():
    model, x = built("centred")
    fast, seen = pf.accelerate(model, example=x), []
    with torch.autocast("cpu"):
        assert torch.equal(fast(x), model(x))
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        fast(x)
    assert model.skips[0] in seen
    program = torch.export.export(fast, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    x = x.repeat(2, 1, 1, 1)
    assert relative_error(program.module()(x), model(x)) < 1e-5


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
def test_weight_norm_is_traced_and_leaves_its_weight():
    model, x = built("factorized")
    expected = copy.deepcopy(model)
    for twin in (model, expected):
        nn.utils.weight_norm(twin.layers[0].mlp[0])
    fast = pf.accelerate(model, strict=True)
    for _ in range(2):
        assert_same(fast, expected, x)
        ours, theirs = (twin.layers[0].mlp[0] for twin in (model, expected))
        assert torch.equal(ours.weight, theirs.weight)
        assert ours.weight.grad_fn
        ours.weight_g.data += 1
        theirs.weight_g.data += 1
    assert_all_replaced(fast)


def test_dropout_drops_the_same_values():
    model, x = built("factorized")
    model.layers[0].mlp.insert(1, nn.Dropout(0.3))
    fast = pf.accelerate(model, strict=True)
    assert_same(fast, model, x)
    assert_all_replaced(fast)


def test_results_in_tuples_and_dicts():
    layer = Custom(lambda *arguments: {"y": [low_pass_in_place(*arguments), None]})
    y, expected = pf.accelerate(layer, strict=True)(x := sample()), layer(x)
    assert (type(y), type(y["y"]), y["y"][1]) == (dict, list, None)
    assert relative_error(y["y"][0], expected["y"][0]) < 1e-5
