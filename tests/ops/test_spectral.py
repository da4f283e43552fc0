import math
import random
from functools import partial

import pytest
import torch

import picp_fast as pf
from picp_fast.ops import spectral_conv
from tests.ops.support import Calls, by_fft, operands
from tests.support import assert_matches_reference, on_reference, relative_error


def by_definition(x, weight):
    """Σ over modes and points, written out, with no FFT and no tables."""
    grid, modes = x.shape[2:], weight.shape[2:-1]
    axes = [torch.arange(m) - m // 2 for m in modes[:-1]] + [torch.arange(modes[-1])]
    k = torch.cartesian_prod(*axes).view(-1, len(grid)).double()
    points = torch.cartesian_prod(*[torch.arange(n).double() / n for n in grid]).view(-1, len(grid))
    sizes = torch.tensor(grid)
    held = ((2 * k >= -sizes) & (2 * k < sizes))[:, :-1].all(1) & (2 * k[:, -1] <= grid[-1])
    count = held * torch.where(2 * k[:, -1] % grid[-1] == 0, 1, 2)
    waves = torch.exp(2j * math.pi * (k @ points.T))
    spectrum = x.flatten(2).to(waves.dtype) @ waves.conj().T / len(points)
    mixed = torch.einsum("bik,iok->bok", spectrum, torch.view_as_complex(weight).flatten(2))
    return ((mixed * count) @ waves).real.unflatten(2, grid)


@pytest.mark.parametrize(
    ("grid", "modes"),
    [
        ((8,), (3,)),
        ((6,), (9,)),
        ((9, 8), (4, 5)),
        ((4, 7), (8, 8)),
        ((5, 1), (6, 2)),
        ((4, 5, 6), (4, 3, 4)),
        ((4, 3, 5, 6), (4, 2, 6, 3)),
    ],
)
def test_reference_and_oracle_are_the_definition(grid, modes):
    x, weight = (t.double() for t in operands(2, 3, 2, grid, modes, block=False))
    assert relative_error(by_fft(x, weight), by_definition(x, weight)) < 1e-13
    assert relative_error(spectral_conv(x, weight), by_definition(x, weight)) < 1e-13


def random_operands(seed):
    rng = random.Random(seed)
    axes, block = 1 + seed % 3, seed % 4 > 0
    sizes = [[1, 2, 17, 64, 97, 260, 531], [1, 2, 5, 13, 16, 31, 40, 67], [1, 2, 3, 7, 8, 11, 18]][axes - 1]
    grid = [rng.choice(sizes) for _ in range(axes)]
    modes = [rng.choice([1, 2, 3, 8, 12, 19]) for _ in range(axes)]
    channels = [rng.choice([1, 2, 3, 5, 7]) for _ in range(2)]
    return operands(rng.choice([1, 2, 5]), *channels, grid, modes, block)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(36))
def test_random_shapes_match_reference(device, seed):
    assert_matches_reference(partial(spectral_conv, gelu=seed % 4 > 1), random_operands(seed), device)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize("seed", range(40))
def test_reference_matches_torchs_fft(seed, dtype, tolerance):
    many_modes = [((600,), (300,)), ((601,), (41,)), ((420, 4), (410, 3)), ((5, 7, 100), (4, 8, 51))]
    tensors = random_operands(seed) if seed < 36 else operands(2, 2, 3, *many_modes[seed - 36], block=True)
    results = []
    for function, precision in (spectral_conv, dtype), (by_fft, torch.float64):
        leaves = [t.to(precision, copy=True).requires_grad_() for t in tensors]
        y = on_reference(function, *leaves, gelu=seed % 4 > 1)
        results.append([y, *torch.autograd.grad(y.square().sum(), leaves)])
    assert max(map(relative_error, *results)) < tolerance


@pytest.mark.parametrize("shape", [(16, 5), (3, 12), (1, 1), (8, 16)])
def test_resizing_reference_matches_torchs_fft(shape):
    x, weight = (t.double() for t in operands(2, 2, 3, (8, 8), (8, 5), block=False))
    assert (
        relative_error(spectral_conv(x, weight, output_shape=shape), by_fft(x, weight, shape=shape)) < 1e-13
    )


def test_reference_takes_a_large_weight_in_chunks():
    x, weight = (t.double() for t in operands(2, 30, 31, (34, 40), (30, 19), block=False))
    assert relative_error(spectral_conv(x, weight), by_fft(x, weight)) < 1e-13


def test_reference_is_real_matrix_products():
    with Calls() as calls:
        on_reference(spectral_conv, *operands(2, 3, 2, (6, 7, 8), (4, 4, 3), block=True), gelu=True)
    assert "aten::bmm" in calls.names
    assert not [name for name in calls.names if "fft" in name or "complex" in name or "picp" in name]


def test_tables_first_made_under_a_transform_or_a_mode_serve_later_calls():
    for size, first in enumerate([torch.func.jacrev, torch.inference_mode(), torch.device("meta")], start=21):
        x, weight = (t.double() for t in operands(1, 1, 1, (size,), (3,), block=False))
        if isinstance(first, torch.device):
            with first:
                spectral_conv(x, weight)
        else:
            first(spectral_conv)(x, weight)
        gradients = [
            torch.autograd.grad(f(x.requires_grad_(), weight).sum(), x)[0] for f in (spectral_conv, by_fft)
        ]
        assert relative_error(*gradients) < 1e-13


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("batch", "inputs", "outputs", "grid", "modes"),
    [
        pytest.param(1, 20, 33, (9, 20), (4, 3), id="channels past a register tile"),
        pytest.param(1, 70, 67, (24,), (3,), id="channels past a GPU tile"),
        pytest.param(19, 3, 2, (12,), (4,), id="batch past a tile"),
        pytest.param(1, 2, 2, (3, 300), (2, 5), id="lines longer than a tile"),
        pytest.param(1, 2, 1, (530, 3), (6, 2), id="a leading axis past the depth block"),
        pytest.param(1, 1, 2, (5, 19, 17), (4, 4, 3), id="slices wider than a panel"),
        pytest.param(1, 2, 1, (70, 72), (66, 35), id="many modes"),
        pytest.param(2, 2, 1, (4, 3, 2, 6), (4, 2, 2, 3), id="four axes"),
        pytest.param(1, 1, 2, (3, 2, 2, 260), (2, 2, 2, 105), id="the FFT route in 4D"),
        pytest.param(2, 2, 3, (600,), (300,), id="the FFT route"),
        pytest.param(1, 2, 2, (420, 4), (410, 3), id="the FFT route in 2D"),
    ],
)
@pytest.mark.parametrize("block", [False, True])
def test_tile_edges_match_reference(device, batch, inputs, outputs, grid, modes, block):
    tensors = operands(batch, inputs, outputs, grid, modes, block)
    assert_matches_reference(partial(spectral_conv, gelu=block), tensors, device)


def test_bias_without_skip_matches_reference(device):
    x, weight, _, bias = operands(2, 3, 4, (6, 9), (4, 3), block=True)
    assert_matches_reference(
        lambda x, w, b: spectral_conv(x, w, None, b, gelu=True), [x, weight, bias], device
    )


@pytest.mark.parametrize("shape", [(16, 5), (3, 12), (1, 1), (8, 16)])
def test_resizing_matches_reference(device, shape):
    inputs = operands(2, 2, 3, (8, 8), (8, 5), block=False)
    assert_matches_reference(partial(spectral_conv, output_shape=shape), inputs, device)


@pytest.mark.parametrize("seed", range(6))
def test_listed_frequencies_match_reference(device, seed):
    rng = random.Random(seed)
    grid, shape = ([rng.randint(4, 21) for _ in range(2 + seed % 2)] for _ in range(2))
    frequencies = [
        list(zip(rng.sample(range(n), 4), rng.sample(range(-m, 0), 4), strict=True))
        for n, m in zip(grid[:-1], shape[:-1], strict=True)
    ]
    inputs = operands(2, 2, 3, grid, [4] * len(grid), block=False)
    assert_matches_reference(
        partial(spectral_conv, output_shape=shape, frequencies=frequencies), inputs, device
    )


def test_listed_frequencies_move_a_wave():
    def wave(k):
        return torch.cos(2 * math.pi * (k * torch.arange(9)[:, None] / 9 + torch.arange(8) / 8))[None, None]

    y = spectral_conv(wave(2) + wave(3), unit_weight(1, 2), frequencies=[[(2, -1)]])
    assert relative_error(y, wave(-1)) < 1e-6


def unit_weight(*modes):
    return torch.tensor([1.0, 0.0]).expand(1, 1, *modes, 2)


def test_constant_stays_constant_on_an_odd_grid(device):
    y = spectral_conv(torch.ones(1, 1, 9, 8, device=device), unit_weight(8, 4).to(device))
    assert relative_error(y, torch.ones(1, 1, 9, 8)) < 1e-6


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("k", [1, 4])  # 4 is the coarse grid's Nyquist frequency
def test_resized_cosine_stays_that_cosine(device, axis, k):
    def cosine(n):
        wave = torch.cos(2 * math.pi * k * torch.arange(n) / n)
        return wave.view([n if a == axis else 1 for a in range(3)]).expand(1, 1, n, n, n)

    y = spectral_conv(cosine(8).to(device), unit_weight(12, 12, 6).to(device), output_shape=(16, 16, 16))
    assert relative_error(y, cosine(16)) < 2e-6


def test_gradients_that_vanish_are_exactly_zero(device):
    x, weight = (t.to(device).requires_grad_() for t in operands(3, 2, 2, (8, 6), (8, 4), block=False))
    spectral_conv(x, weight).square().sum().backward()
    real_modes = weight.grad[:, :, [0, 4]][:, :, :, [0, 3]]  # the frequencies (-4 or 0, 0 or 3)
    assert (real_modes[..., 1] == 0).all()
    assert (real_modes[..., 0] != 0).all()


def test_strided_and_lazily_negated_operands(device):
    x, weight, skip, bias = (t.to(device) for t in operands(2, 3, 3, (7, 6), (4, 3), block=True))
    views = [x.transpose(2, 3).contiguous().transpose(2, 3), (-weight)._neg_view(), skip.T.contiguous().T]
    assert torch.equal(
        spectral_conv(*views, bias.repeat_interleave(2)[::2]), spectral_conv(x, weight, skip, bias)
    )


def test_a_nan_stays_in_its_sample(device):
    x, *parameters = (t.to(device) for t in operands(3, 2, 2, (5, 19), (4, 3), block=True))
    clean = spectral_conv(x, *parameters, gelu=True)
    x[1, 0, 0, 0] = torch.nan
    y = spectral_conv(x, *parameters, gelu=True)
    assert y[1].isnan().all()
    assert torch.equal(y[::2], clean[::2])


@pytest.mark.parametrize("wanted", range(4))
def test_each_gradient_alone(device, wanted):
    tensors = operands(2, 3, 2, (6, 7), (4, 3), block=True)

    def function(leaf):
        return spectral_conv(*[leaf if i == wanted else t.to(leaf) for i, t in enumerate(tensors)], gelu=True)

    assert_matches_reference(function, [tensors[wanted]], device)


@pytest.mark.parametrize("threads", [1, 3, 7, 40])
@pytest.mark.parametrize(
    ("grid", "modes"),
    [
        ((1500,), (20,)),
        ((300,), (50,)),
        ((37, 70), (10, 6)),
        ((14, 13, 20), (6, 6, 4)),
        pytest.param((90, 150), (10, 6), id="planes that threads share"),
        pytest.param((23, 19, 30), (6, 6, 4), id="volumes that threads share"),
    ],
)
def test_any_thread_count(set_threads, threads, grid, modes):
    set_threads(threads)
    assert_matches_reference(partial(spectral_conv, gelu=True), operands(1, 19, 18, grid, modes, True), "cpu")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 4, 8, 8)}, ValueError, r"\(batch, 3, n1, n2\).*got \(2, 4, 8, 8\)"),
        ({"x": torch.ones(2, 3, 8)}, ValueError, r"\(batch, 3, n1, n2\)"),
        ({"x": torch.ones(2, 3, 8, 0)}, ValueError, "at least one point"),
        ({"x": torch.ones(2, 3, 8, 8).numpy()}, TypeError, "expected a tensor"),
        ({"x": torch.ones(2, 3, 8, 8).double()}, TypeError, "torch.float32, like the weights"),
        ({"x": torch.ones(2, 3, 8, 8).bool()}, TypeError, "floating-point"),
        ({"x": torch.ones(2, 3, 8, 8, device="meta")}, ValueError, "input on cpu"),
        ({"weight": torch.ones(3, 2, 4, 3)}, ValueError, r"\(inputs, outputs, \*modes, 2\)"),
        ({"skip": torch.ones(3, 2)}, ValueError, r"skip weight of shape \(2, 3\)"),
        ({"bias": torch.ones(3)}, ValueError, r"bias of shape \(2,\)"),
        ({"frequencies": [[(0, 0)]]}, ValueError, r"\[4\] pairs"),
        ({"frequencies": [[(0, 0), (1, 1), (2, 2), (8, 3)]]}, ValueError, "differ on 8 points"),
        ({"output_shape": (4,)}, ValueError, "2 positive sizes"),
        ({"output_shape": (4, 4), "skip": torch.ones(2, 3)}, ValueError, "input's grid"),
    ],
)
def test_bad_input_names_what_was_expected(change, error, message):
    with pytest.raises(error, match=message):
        spectral_conv(**{"x": torch.ones(2, 3, 8, 8), "weight": torch.ones(3, 2, 4, 3, 2)} | change)


@pytest.mark.parametrize("training", [False, True])
def test_registration(training):
    tensors = [t.requires_grad_(training) for t in operands(2, 3, 2, (6, 7), (4, 3), block=True)]
    results = torch.library.opcheck(
        torch.ops.picp_fast.spectral_conv.activated, (*tensors, (6, 7), 1, [], training, "cpu")
    )
    assert set(results.values()) == {"SUCCESS"}


def test_reference_derivatives():
    inputs = [t.double().requires_grad_() for t in operands(1, 2, 2, (4, 4), (4, 3), block=True)]
    with pf.backend("reference"):
        assert torch.autograd.gradcheck(partial(spectral_conv, gelu=True), inputs, check_forward_ad=True)
