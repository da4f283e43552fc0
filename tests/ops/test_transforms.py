import random

import pytest
import torch

import picp_fast as pf
from picp_fast.ops import activations, irfftn, rfftn
from picp_fast.ops.spectral.finishing import finish
from picp_fast.ops.spectral.mixing import mix
from picp_fast.ops.spectral.transforms import transform
from tests.support import assert_matches_reference, on_reference, operators_run, relative_error


def corner(x, modes, dims):
    """For each axis, the bins of torch's full spectrum that `modes` keep."""
    bins = []
    for m, dim in zip(modes, dims, strict=True):
        k = torch.fft.fftfreq(x.shape[dim], 1 / x.shape[dim]).round()
        bins.append(
            torch.arange(min(m, x.shape[dim] // 2 + 1))
            if dim == dims[-1]
            else ((-m <= k) & (k < m)).nonzero()[:, 0]
        )
    return list(zip(dims, bins, strict=True))


def by_torch(x, factor, modes, dims, norm):
    """The kept modes, and the field that they give once multiplied by `factor`."""
    full = spectrum = torch.fft.rfftn(x, dim=dims, norm=norm)
    for dim, bins in corner(x, modes, dims):
        spectrum = spectrum.index_select(dim, bins)
    padded = spectrum * factor
    for dim, bins in corner(x, modes, dims):
        zeros = padded.new_zeros(
            [full.shape[dim] if axis == dim % x.ndim else n for axis, n in enumerate(padded.shape)]
        )
        padded = zeros.index_copy(dim, bins, padded)
    return spectrum, torch.fft.irfftn(padded, [x.shape[dim] for dim in dims], dims, norm)


def by_ours(x, factor, modes, dims, norm):
    spectrum = rfftn(x, modes, dims, norm)
    return spectrum, irfftn(spectrum * factor, [x.shape[dim] for dim in dims], dims, norm)


def assert_is_torchs(seed, tolerance, **conversion):
    rng, axes = random.Random(seed), 1 + seed % 5
    x = torch.randn([rng.choice([1, 2, 3, 4] if axes > 2 else [2, 7, 8, 21]) for _ in range(axes + seed % 3)])
    dims = [dim - rng.choice([0, x.ndim]) for dim in rng.sample(range(x.ndim), axes)]
    options = [rng.choice([1, 2, 5]) for _ in dims], dims, rng.choice(["backward", "ortho", "forward"])
    results = []
    for function, leaf in (by_ours, x.to(**conversion, copy=True)), (by_torch, x.double()):
        spectrum, y = function(leaf.requires_grad_(), 0.6 + 0.8j, *options)
        results.append([torch.view_as_real(spectrum), y, *torch.autograd.grad(y.square().sum(), leaf)])
    assert max(map(relative_error, *results)) < tolerance


@pytest.mark.parametrize("seed", range(8))
def test_kernels_give_torchs_lowest_modes(device, seed):
    assert_is_torchs(seed, 1e-5, device=device)


@pytest.mark.parametrize("seed", range(30))
def test_reference_gives_torchs_lowest_modes(seed):
    assert_is_torchs(seed, 1e-12, dtype=torch.float64)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_with_all_modes_they_are_torchs_transforms(backend):
    x = torch.randn(3, 6, 301)
    with pf.backend(backend):
        spectrum = rfftn(x, (99, 999))
        torch.testing.assert_close(spectrum, torch.fft.rfft2(x), atol=1e-4, rtol=0)
        assert (
            relative_error(irfftn(spectrum.conj(), (6, 301)), torch.fft.irfft2(spectrum.conj(), (6, 301)))
            < 1e-5
        )


@pytest.mark.parametrize("shape", [(5, 6), (20, 17)], ids=str)
def test_a_wave_keeps_its_amplitude_on_another_grid(shape):
    def wave(rows, columns):
        return torch.cos(
            torch.pi * (-4 * torch.arange(rows)[:, None] / rows + 2 * torch.arange(columns) / columns)
        )

    assert (
        relative_error(
            irfftn(rfftn(wave(12, 12), (5, 5), norm="forward"), shape, norm="forward"), wave(*shape)
        )
        < 1e-5
    )


def smoothed(x):
    return irfftn(rfftn(x.sin(), (2, 3)) * 1j, x.shape[-2:])


@pytest.mark.parametrize(
    "transformed",
    [
        torch.vmap(smoothed),
        torch.func.hessian(lambda x: smoothed(x).square().sum()),
        torch.compile(smoothed, fullgraph=True, backend="aot_eager"),
        torch.autocast("cpu")(smoothed),
    ],
    ids=["vmap", "hessian", "compile", "autocast"],
)
def test_with_the_rest_of_torch(transformed):
    x = torch.randn(2, 5, 6)
    assert relative_error(transformed(x), on_reference(transformed, x.double())) < 1e-5


def test_no_fft_runs_and_an_empty_batch_passes():
    assert not [name for name in operators_run(smoothed, torch.randn(2, 5, 6)) if "fft" in name]
    assert smoothed(torch.ones(0, 5, 6)).shape == (0, 5, 6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: rfftn(x.cfloat(), 2), TypeError, "real floating-point"),
        (lambda x: irfftn(x, 4), TypeError, "complex tensor"),
        (lambda x: rfftn(x, 0), ValueError, "modes must be an integer"),
        (lambda x: rfftn(x, 2, (0, 1)), ValueError, "one entry of modes for each axis"),
        (lambda x: rfftn(x, (2, 2), (1, -1)), ValueError, "different, non-empty axes"),
        (lambda x: rfftn(x, (2, 2, 2)), ValueError, r"of shape \(4, 4\)"),
        (lambda x: rfftn(x, 2, norm="none"), ValueError, "backward, ortho, forward"),
        (lambda x: irfftn(x.cfloat(), (4, 0)), ValueError, "positive sizes"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, 4))


# Any frequencies, in any order: the last axis has a negative one, and the highest that its grid holds.
GRID, LISTED = (7, 10), [3, 3, 2, -1, 0, 5, -2, 1]


def test_listed_frequencies_are_torchs():
    x = torch.randn(2, 3, *GRID, dtype=torch.float64)
    expected = torch.view_as_real(torch.fft.fft2(x)[..., [2, -1, 0], :][..., [5, -2, 1]])
    assert relative_error(transform(x, (2, 3), GRID, LISTED), expected) < 1e-14


def test_a_block_from_separate_steps(device):
    def block(x, weight, skip, bias):
        spectrum = mix(transform(x, (2, 3), GRID, LISTED), weight)
        return finish(x, (spectrum, skip, bias), LISTED, True, activations.SILU)

    shapes = (2, 3, *GRID), (3, 4, 3, 3, 2), (4, 3), (4,)
    assert_matches_reference(block, [*map(torch.randn, shapes)], device)


@pytest.mark.parametrize("rows", [(3,), (2, 3), (2, 70)])
@pytest.mark.parametrize("planar", [False, True])
def test_mix_is_an_einsum(rows, planar):
    a, b = torch.randn(*rows, 3, 5, 2), torch.randn(3, 4, 5, 2)
    expected = torch.einsum("...ik,iok->...ok", torch.view_as_complex(a), torch.view_as_complex(b))
    a = a.movedim(-1, 0).contiguous().movedim(0, -1) if planar else a
    assert relative_error(mix(a, b), torch.view_as_real(expected)) < 1e-6
    assert_matches_reference(mix, [a, b], "cpu")


@pytest.mark.large
@torch.no_grad()
def test_inductor_builds_the_right_tables():
    """It has taken frequency times position for an index, and simplified that to zero."""
    layer, x = pf.SpectralConv(8, 8, (16, 16), factorized=True), torch.randn(8, 8, 64, 64)
    assert relative_error(torch.compile(layer)(x), layer(x)) < 1e-5
