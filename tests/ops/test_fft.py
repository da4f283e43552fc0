"""The route for very many modes: its results in each form, and its cost beside the classic layer's."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import picp_fast as pf
from bench.peers import ClassicLayer
from picp_fast.ops.spectral import fft, passes, reference
from picp_fast.ops.spectral.basis import Basis
from tests.support import relative_error

BASES = {
    "1D": ((9,), (range(4),)),
    "1D with Nyquist": ((8,), (range(5),)),
    "2D": ((7, 10), (range(-2, 2), range(3))),
    "2D whole": ((6, 8), (range(-3, 3), range(5))),
    "3D": ((4, 5, 6), (range(-2, 2), range(-1, 2), range(4))),
    "listed": ((9, 8), ((3, -4, 0, 1), (4, 1, 2))),
    "negative on the last axis": ((5, 8), (range(-1, 2), (0, 1, -2, -1, 4))),
}


@pytest.mark.parametrize("name", BASES)
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_directions_match_the_tables(monkeypatch, name, normalized, staged, where):
    monkeypatch.setitem(fft._STAGED_BELOW, where, 9 * staged)
    basis = Basis(*BASES[name], normalized)
    x, spectrum = torch.randn(2, 3, *basis.grid), torch.randn(2, 3, *map(len, basis.frequencies), 2)
    actual = torch.empty_like(spectrum, device=where)
    fft.analyze(x.to(where), basis, None, None, actual)
    assert (
        relative_error(actual, reference.analyze(x.double(), basis).movedim((0, -2, -1), (-1, 0, 1))) < 1e-6
    )
    expected = reference.synthesize(spectrum.double().movedim((-1, 0, 1), (0, -2, -1)).contiguous(), basis)
    assert (
        relative_error(fft.synthesized(spectrum.to(where), basis, None, None, None, 0, None), expected) < 1e-6
    )


class Traffic(TorchDispatchMode):
    """The bytes that each CUDA kernel would read and write, with those that torch's FFTs and `bmm` hide."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result, name, first = function(*arguments, **options or {}), function.name(), arguments[0]
        if function.is_view or any(word in name for word in ("empty", "view", "resize", "fill")):
            return result
        read = [] if "zero" in name else arguments[1:] if "copy_" in name else arguments
        size = sum(t.nbytes for t in [*tree_leaves(read), result] if isinstance(t, torch.Tensor))
        self.kernels += [2 * result.nbytes if "index_select" in name else size]
        if "fft" in name:
            dims, normalization = arguments[1:3]
            self.kernels += [size] * (len(dims) - 1) + [2 * result.nbytes] * bool(normalization)
            innermost = first.movedim(dims, list(range(-len(dims), 0))).is_contiguous()
            self.kernels += [2 * first.nbytes] * ("c2r" in name or not innermost)  # cuFFT gets a copy
        elif "bmm" in name:  # and so does cuBLAS, of a matrix with no contiguous axis
            self.kernels += [2 * t.nbytes for t in arguments if 1 not in t.stride()[1:]]
        return result


@pytest.mark.parametrize(
    ("grid", "modes"), [((512,), (128,)), ((256, 256), (100, 100)), ((256, 1024), (100, 100))], ids=str
)
def test_no_more_kernels_and_fewer_bytes_than_the_classic_layer(monkeypatch, grid, modes):
    monkeypatch.setitem(fft._STAGED_BELOW, "cpu", fft._STAGED_BELOW["cuda"])
    layer, x = pf.SpectralConv(2, 2, modes).requires_grad_(False), torch.randn(2, 2, *grid)
    classic, arguments = ClassicLayer(layer), (x, layer.weight, None, None, grid, 0, (), False, "cpu")
    passes._forward(*arguments)
    with Traffic() as theirs, torch.no_grad():
        classic(x)
    monkeypatch.setattr(pf.ops.dispatch, "modes_active", lambda: False)  # so that tables are not built anew
    with Traffic() as ours:
        spectrum = passes._forward(*arguments[:-2], True, "cpu")[1]
    ours.kernels.append(2 * spectrum.nbytes + layer.weight.nbytes)  # the mixing, which torch does not see
    assert len(ours.kernels) <= len(theirs.kernels)
    assert sum(ours.kernels) < 0.9 * sum(theirs.kernels)
