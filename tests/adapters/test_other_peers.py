"""The classic model, and PhysicsNeMo's and PDEBench's where they are installed: see `make test-peers`."""

from importlib.util import find_spec

import pytest
import torch

import picp_fast as pf
from bench import peers
from tests.adapters.support import Layer, assert_all_replaced, assert_same, entry

GRIDS = [(17,), (12, 9), (5, 8), (8, 7, 10), (5, 6, 8)]  # with 4 modes, corners overlap on the smaller ones


def enlarge_spectral_weights(model):
    for name, parameter in model.named_parameters():
        if "weights" in name:
            parameter.data = torch.randn_like(parameter) / 3
    return model


@pytest.mark.parametrize("size", [9, 5, 3])
def test_classic_layer(device, size):
    layer = Layer().to(device)
    assert_same(pf.accelerate(layer, strict=True), layer, torch.randn(2, 4, size, 7, device=device))


def test_classic_layer_on_four_axes():
    layer = enlarge_spectral_weights(peers.ClassicLayer(pf.SpectralConv(2, 3, (2, 1, 2, 2))))
    assert_same(pf.accelerate(layer, strict=True), layer, torch.randn(2, 2, 5, 4, 6, 5))


@pytest.mark.parametrize("grid", GRIDS)
def test_classic_model(grid):
    model = enlarge_spectral_weights(peers.ClassicFNO(pf.FNO(2, 1, (4,) * len(grid), width=5, padding=1)))
    fast = pf.accelerate(model, strict=True)
    assert_same(fast, model, torch.randn(2, 2, *grid))
    assert entry(fast, "").replaced == ("linear, 3 x spectral + skip + gelu, spectral + skip, mlp",)


@pytest.mark.parametrize("grid", GRIDS)
def test_pdebench(grid):
    fno = pytest.importorskip("pdebench.models.fno.fno")
    model = enlarge_spectral_weights(getattr(fno, f"FNO{len(grid)}d")(2, *[4] * len(grid), 5, 3))
    fast = pf.accelerate(model, strict=True)
    assert_same(fast, model, torch.randn(2, *grid, 6), torch.randn(2, *grid, len(grid)))
    assert entry(fast, "").replaced == ("linear, 3 x spectral + skip + gelu, spectral + skip, mlp",)


@pytest.mark.parametrize("grid", [*GRIDS, (8, 9, 5, 8)])
@pytest.mark.parametrize("padding", [0, 2])
def test_physicsnemo(grid, padding):
    fno = (
        peers.import_physicsnemo()
        if find_spec("physicsnemo")
        else pytest.skip("PhysicsNeMo is not installed")
    )
    model = fno.FNO(2, 3, dimension=len(grid), latent_channels=6, num_fno_modes=4, padding=padding)
    fast = pf.accelerate(enlarge_spectral_weights(model), strict=True)
    assert_same(fast, model, torch.randn(2, 2, *grid))
    assert_all_replaced(fast)
    assert entry(fast, "spec_encoder").replaced == ("mlp, 3 x spectral + skip + gelu, spectral + skip",)
