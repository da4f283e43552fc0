"""Factorized layers, and results on another grid."""

import pytest
import torch

import picp_fast as pf
from tests.nn.support import lively, small_fno
from tests.support import relative_error


@pytest.mark.parametrize("grid", [(9,), (8, 7), (3, 6, 5), (4, 3, 5, 6)], ids=str)
def test_a_factorized_layer_is_a_sum_of_layers_along_lines(grid):
    modes = (3, 2, 4, 2)[: len(grid)]
    layer, x = lively(pf.SpectralConv(2, 3, modes, factorized=True)), torch.randn(2, 2, *grid)
    expected = 0
    for axis, weight in enumerate(torch.view_as_complex(layer.weight.double()).split(modes, 2), start=2):
        spectrum = torch.fft.rfft(x.double().movedim(axis, -1))[..., : weight.shape[2]]
        mixed = torch.einsum("bi...k,iok->bo...k", spectrum, weight[..., : spectrum.shape[-1]])
        expected += torch.fft.irfft(mixed, x.shape[axis]).movedim(-1, axis)
    assert relative_error(layer(x), expected) < 1e-5
    assert layer(x).is_contiguous()
    assert layer(x[:0]).shape == (0, 3, *grid)


def test_a_factorized_model_is_the_same_fused_called_rebuilt_and_exported():
    model, x = small_fno(factorized=True, padding=0.2), torch.randn(3, 2, 9, 7)
    expected, rebuilt = model(x), pf.FNO(**model.config)
    rebuilt.load_state_dict(model.state_dict())
    assert torch.equal(rebuilt(x), expected)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert relative_error(model(x), expected) < 1e-5
    program = torch.export.export(model, (x[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert relative_error(program.module()(x), expected) < 1e-5


def smooth(rows, columns, periods):
    y, x = torch.arange(rows)[:, None] / rows, torch.arange(columns) / columns
    return torch.stack(
        [torch.sin(2 * torch.pi * periods * (x + y)), torch.cos(2 * torch.pi * periods * x) + 0 * y]
    )[None]


@pytest.mark.parametrize("shape", [(48, 60), (24, 21), (19, 30)], ids=str)
@pytest.mark.parametrize("factorized", [False, True])
def test_a_periodic_result_on_another_grid_is_that_grids(shape, factorized):
    for module in (
        small_fno(coordinates=False, factorized=factorized),
        pf.SpectralConv(2, 2, (3, 3), factorized),
    ):
        assert relative_error(module(smooth(24, 30, 1), shape), module(smooth(*shape, 1))) < 1e-3


def test_a_padded_result_is_interpolated_without_ringing():
    """With no spectral weights the model acts on each point alone, so the right values are known."""
    model = small_fno(padding=0.25)
    for block in model.blocks:
        block.spectral.weight.data.zero_()
    x = smooth(24, 30, 0.3).requires_grad_()
    for shape in (48, 60), (17, 101):
        assert (model(x, shape) - model(smooth(*shape, 0.3))).abs().max() < 1e-4
    assert relative_error(model(x, (48, 60))[..., ::2, ::2], model(x)) < 1e-6
    assert torch.equal(model(x, (24, 30)), model(x))
    assert torch.autograd.gradcheck(
        lambda x: model.double()(x, (5, 2)), [x[..., :3, :5].double()], fast_mode=True
    )


@pytest.mark.parametrize("shape", [(8,), (8, 0), 8, (8.0, 8.0)], ids=str)
def test_a_bad_output_shape_is_named(shape):
    with pytest.raises(ValueError, match="output_shape of 2 positive sizes"):
        small_fno()(torch.ones(1, 2, 8, 8), shape)
