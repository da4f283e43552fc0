"""Every op on a device that has no kernels of ours and no float64."""

import pytest
import torch

import picp_fast as pf
from picp_fast.ops import band, dispatch, elementwise, histogram
from tests.nn.support import gradients, small_fno
from tests.ops.support import layer, operands
from tests.stand_in import DEVICE
from tests.support import relative_error


def dropped(x):
    torch.manual_seed(1)
    return elementwise.dropout(x, 0.3)


def counted(x):
    counts, zeros = x.new_zeros(1, 16, dtype=torch.int64), x.new_zeros(len(x), dtype=torch.int64)
    histogram.add_histogram(counts, x.abs(), zeros, zeros, 27)
    return counts


def normal(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


OPS = {
    "spectral": (pf.ops.spectral_conv, lambda: operands(2, 3, 2, (6, 7, 5), (4, 4, 3), block=True)),
    "many modes": (pf.ops.spectral_conv, lambda: operands(2, 3, 2, (6, 200), (4, 100), block=True)),
    "mlp": (pf.ops.mlp, lambda: [torch.randn(2, 3, 5), *layer(3, 4), *layer(4, 2)]),
    "dropout": (dropped, normal((3, 50))),
    "select": (lambda x: pf.ops.kth_value(x, [2, 5], 0), normal((9, 4))),
    "histogram": (counted, normal((3, 50))),
    "bounds": (lambda x, q: band.bounds(x, x, x.abs(), q)[1], normal((2, 1, 9), (1, 1, 1))),
    "band sums": (
        lambda x, y: band.band_sums(x - 1, x + 1, x, y, y > -1, x[0, 0] > 0),
        normal(*[(2, 1, 9)] * 2),
    ),
    "differences": (pf.FiniteDifferences(4).laplacian, normal((2, 1, 9, 8))),
    "diffusion": (lambda k, u: pf.Diffusion(pf.Channel(0), 1.0)(k.exp(), u), normal(*[(2, 1, 9, 8)] * 2)),
    "elasticity": (lambda u: pf.Elasticity()(None, u), normal((2, 3, 4, 5, 3))),
}


@pytest.mark.parametrize("name", OPS)
def test_each_op_gives_the_kernels_result(name):
    function, make = OPS[name]
    tensors = make()
    actual = function(*[t.to(DEVICE) for t in tensors])
    assert actual.device == (torch.device("cpu") if name == "band sums" else DEVICE)
    assert relative_error(actual, function(*tensors)) < 1e-5


def test_a_model_trains_there_under_any_autocast():
    model, x = small_fno(padding=1), torch.randn(2, 2, 8, 7)
    expected = gradients(model, x)
    with torch.autocast("cpu"):
        assert dispatch.choose(x.to(DEVICE)) == "reference"
        assert model.to(DEVICE)(x.to(DEVICE)).dtype == torch.float32
    assert max(map(relative_error, gradients(model, x.to(DEVICE)), expected)) < 1e-5


def test_float64_work_moves_to_the_cpu():
    wide = dispatch.widened(torch.ones(2, device=DEVICE))
    assert (wide.device.type, wide.dtype) == ("cpu", torch.float64)
