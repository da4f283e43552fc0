import math

import pytest
import torch
from torch.nn import functional

import picp_fast as pf
from picp_fast.ops import dispatch
from picp_fast.ops.elementwise import dropout, gelu
from tests.support import assert_matches_reference, relative_error


def derivatives(function, z, orders):
    results = [function(z.requires_grad_())]
    for _ in range(orders):
        results += torch.autograd.grad(results[-1].sum(), z, create_graph=True)
    return results


def test_gelus_derivatives_are_torchs(device):
    z = torch.cat([torch.linspace(-15, 15, 1203), torch.tensor([-1e4, 1e4])]).to(device)
    actual = derivatives(lambda z: gelu(z, dispatch.choose(z)), z, orders=5)
    expected = derivatives(functional.gelu, z.detach().double(), orders=5)
    for ours, exact in zip(actual, expected, strict=True):
        assert ((ours - exact).abs() <= 1e-6 * (exact.abs() + exact[400:800].abs().max())).all()


def test_gelu_and_its_derivatives_are_torchs_where_z_is_not_finite(device):
    z = torch.tensor([1.0, torch.nan, -torch.inf, torch.inf], device=device)
    actual = derivatives(lambda z: gelu(z, dispatch.choose(z)), z, orders=3)
    expected = derivatives(functional.gelu, z.detach().cpu().double(), orders=3)
    torch.testing.assert_close([t.cpu() for t in actual], [t.float() for t in expected], equal_nan=True)


def test_fused_layers_do_not_hide_minus_infinity(device):
    x, one = torch.ones(1, 1, 8, device=device), torch.ones(1, 1, device=device)
    bias = -torch.inf * one[0]
    assert pf.ops.spectral_conv(x, x.new_ones(1, 1, 2, 2), one, bias, gelu=True).isnan().all()
    assert pf.ops.mlp(x, one, bias, one, one[0]).isnan().all()
    assert pf.ops.mlp(x, one, one[0], one, bias, x, one[0], gelu=True).isnan().all()


def seeded_dropout(x, p=0.3):
    torch.manual_seed(5)
    return dropout(x, p)


@pytest.mark.parametrize("shape", [(1,), (3, 21), (2, 5, 413)])
def test_dropout_matches_reference(device, shape):
    x = torch.randn(shape, device=device)
    assert_matches_reference(lambda x: seeded_dropout(x.to(device)), [x], device)


def test_dropouts_mask_ignores_threads_and_strides(set_threads):
    x = torch.randn(300, 301)
    expected = seeded_dropout(x)
    set_threads(7)
    assert torch.equal(seeded_dropout(x.T.contiguous().T), expected)


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_dropout_draws_independently(p):
    count = 1 << 20
    first, second = (dropout(torch.ones(count), p) for _ in range(2))
    assert first.unique().tolist() == [0, pytest.approx(1 / (1 - p))]
    noise, other = ((mask - 1) * math.sqrt((1 - p) / p) for mask in (first, second))
    # Each lag's correlation, scaled to be a standard normal. The largest of a million of those is about 5.
    spectrum = torch.fft.rfft(noise)
    with_itself = torch.fft.irfft(spectrum * spectrum.conj())[1 : count // 2]
    with_other = torch.fft.irfft(spectrum * torch.fft.rfft(other).conj())
    assert noise.sum().abs() < 4 * math.sqrt(count)
    assert torch.cat([with_itself, with_other]).abs().max() < 6.5 * math.sqrt(count)


def test_dropouts_extremes():
    x = torch.randn(1000)
    assert torch.equal(dropout(x, 0.0), x)
    assert (dropout(x, 1.0) == 0).all()
    assert dropout(x.bfloat16(), 0.5).dtype == torch.bfloat16


def test_dropout_stores_no_field():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        dropout(torch.ones(100, requires_grad=True), 0.5)
    assert saved == [3]


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_vmaps_randomness(randomness):
    masks = torch.vmap(lambda x: dropout(x, 0.5), randomness=randomness)(torch.ones(2, 200))
    assert torch.equal(*masks) == (randomness == "same")


def test_checkpointing_draws_the_same_mask_again():
    model, x = pf.FNO(1, 1, (3,), width=4, dropout=0.4), torch.randn(2, 1, 30, requires_grad=True)
    gradients = []
    for run in model, lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False):
        torch.manual_seed(1)
        gradients += torch.autograd.grad(run(x).square().sum(), x)
    assert relative_error(*gradients) == 0


def test_registration():
    z, a = (torch.randn(3, 5, requires_grad=True) for _ in range(2))
    keys = torch.tensor([1, -2, 3], dtype=torch.int32)
    for op, arguments in (("gelu", (z, a, None, 1)), ("dropout", (z, keys, 0, 2.0))):
        results = torch.library.opcheck(getattr(torch.ops.picp_fast, op), (*arguments, "cpu"))
        assert set(results.values()) == {"SUCCESS"}
