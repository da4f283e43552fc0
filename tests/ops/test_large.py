"""Tensors of more than 2³¹ elements, where a 32-bit offset would wrap: `make test-large`.

Inputs and cotangents are zero but for their ends along one axis, and so take almost no memory. The reference
runs on the ends alone. At most one large result is alive at a time.
"""

import ctypes
import math
import mmap
import tempfile
from functools import partial

import pytest
import torch
from torch.nn.functional import gelu as exact_gelu

import picp_fast as pf
from picp_fast.ops import elasticity, memory
from picp_fast.ops.band import band_sums
from picp_fast.ops.band import cpu as band_kernels
from picp_fast.ops.elementwise import dropout, gelu
from picp_fast.ops.histogram import add_histogram
from tests.support import relative_error

pytestmark = pytest.mark.large
PAST = 1 << 31


@pytest.fixture(autouse=True)
def _empty_pool():
    pf.ops.release_memory()


def ends(tensor, dim, length):
    return torch.cat([tensor.narrow(dim, start, length) for start in (0, -length)], dim)


def with_random_ends(shape, dim, length):
    block = mmap.mmap(-1, 4 * math.prod(shape), flags=mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(block, dtype=torch.float32).view(shape)
    block.madvise(mmap.MADV_HUGEPAGE)  # reading then maps the system's one huge page of zeros
    for start in 0, -length:
        tensor.narrow(dim, start, length).normal_()
    return tensor


def assert_ends_agree(function, shape, dim, parameters=(), reach=0, backward=True):
    """Compares the value and all gradients. A point sees others up to `reach` away along `dim`."""
    length = 1 if dim == 0 else 8
    x = with_random_ends(shape, dim, length)
    inputs = [t.requires_grad_(backward) for t in (x, *parameters)]
    small = [t.detach().double().requires_grad_() for t in (ends(x, dim, length + 2 * reach), *parameters)]
    with pf.backend("reference"):
        expected = function(*small)

    y = function(*inputs)
    assert max(x.numel(), y.numel()) > PAST
    assert relative_error(ends(y.detach(), dim, length + 2 * reach), expected) < 1e-5
    if not backward:
        return
    cotangent, edge = with_random_ends(y.shape, dim, length), torch.autograd.graph.get_gradient_edge(y)
    del y
    dx, *others = torch.autograd.grad([edge], inputs, [cotangent])
    gradients = torch.autograd.grad(expected, small, ends(cotangent, dim, length + 2 * reach).double())
    assert max(map(relative_error, [ends(dx, dim, length + 2 * reach), *others], gradients)) < 1e-5


@pytest.mark.parametrize(("inputs", "outputs"), [(32, 1), (1, 32)])
@pytest.mark.parametrize("grid", [(4096,), (64, 64, 64)], ids=str)
def test_spectral_layer(inputs, outputs, grid):
    def layer(x, weight, skip, bias):
        return pf.ops.spectral_conv(x, weight, skip=skip, bias=bias)

    parameters = (
        torch.randn(inputs, outputs, *[3] * len(grid), 2),
        torch.randn(outputs, inputs),
        torch.randn(outputs),
    )
    assert_ends_agree(layer, (PAST // 32 // math.prod(grid) + 2, inputs, *grid), 0, parameters)


@pytest.mark.parametrize(("shape", "outputs"), [((1, 33, 512, 512, 256), 1), ((1, 1, 512, 512, 256), 33)])
def test_spectral_layer_on_one_field(shape, outputs):
    """The last channel starts at 2³¹. The first frequency of a field is its mean."""
    x = with_random_ends(shape, 2, 1)
    weight = torch.randn(shape[1], outputs, 1, 1, 1, 2)
    expected = (
        ends(x, 2, 1).double().sum((0, 2, 3, 4)) / math.prod(shape[2:]) @ weight[..., 0, 0, 0, 0].double()
    )
    assert relative_error(pf.ops.spectral_conv(x, weight)[0, :, -1, -1, -1], expected) < 1e-4


@pytest.mark.parametrize(
    ("shape", "outputs", "dim"),
    [((2050, 16, 1 << 16), 1, 0), ((1, 1, (1 << 27) + 99), 16, 2), ((1, 1, PAST + 99), 1, 2)],
    ids=["many fields", "many channels", "many points"],
)
def test_pointwise_layers(shape, outputs, dim):
    assert_ends_agree(pf.ops.linear, shape, dim, [torch.randn(outputs, shape[1]), torch.randn(outputs)])
    layers = torch.randn(2, shape[1]), torch.randn(2), torch.randn(outputs, 2), torch.randn(outputs)
    assert_ends_agree(pf.ops.mlp, shape, dim, layers)


SCALAR_SHAPES = [((1030, 1, 128, 128, 128), 0), ((1, 1, 2060, 1024, 1024), 2)]


def on_unit_spacing(u, layout="cell"):
    return {"layout": layout, "extent": [points - (layout == "node") for points in u.shape[2:]]}


@pytest.mark.parametrize(("layout", "wall"), [("node", pf.Dirichlet()), ("cell", pf.Robin(2.0))])
@pytest.mark.parametrize(("shape", "dim"), [*SCALAR_SHAPES, ((1, 1, PAST + 99), 2)], ids=str)
def test_diffusion(shape, dim, layout, wall):
    def residual(u):
        return pf.Diffusion(with_ones(u), boundary=wall, **on_unit_spacing(u, layout))(None, u)

    assert_ends_agree(residual, shape, dim, reach=dim // 2)


def test_multigrid():
    assert_ends_agree(partial(pf.Diffusion().estimate_error, None), (8200, 1, 512, 512), 0, backward=False)


def with_ones(u):
    """Ones on the grid of `u`. If they are many, they are one small piece of memory, mapped over and over."""
    if (count := math.prod(u.shape[2:])) < 1 << 26:
        return u.new_ones(u.shape[2:])
    libc, piece = ctypes.CDLL(None), 1 << 26
    block = mmap.mmap(-1, -(-4 * count // piece) * piece, flags=mmap.MAP_PRIVATE)
    ones, shared_and_fixed = torch.frombuffer(block, dtype=torch.float32), mmap.MAP_SHARED | 0x10
    with tempfile.TemporaryFile(buffering=0) as file:
        torch.ones(piece // 4).numpy().tofile(file)
        for start in range(ones.data_ptr(), ones.data_ptr() + len(block), piece):
            place = ctypes.c_void_p(start), ctypes.c_size_t(piece)
            libc.mmap(*place, mmap.PROT_READ, shared_and_fixed, file.fileno(), 0)
    return ones[:count].view(u.shape[2:])


@pytest.mark.parametrize(
    ("shape", "dim"), [((1030, 2, 1024, 1024), 0), ((1, 3, 1400, 1024, 512), 2)], ids=str
)
def test_elasticity(shape, dim):
    """The gradient by u is the same kernel, and that by the stiffness takes the elements' products."""

    def residual(u):
        walls, extent = pf.Robin(2.0), on_unit_spacing(u, "node")["extent"]
        return pf.Elasticity(with_ones(u), boundary=walls, extent=extent)(None, u)

    assert_ends_agree(residual, shape, dim, reach=dim // 2, backward=False)
    u, element = with_random_ends(shape, dim, 2), [0.6, 0.4, 1.0, 0.7, 1.3][: len(shape)]
    products = torch.ops.picp_fast.elasticity_products(u, u, element, "cpu")
    last = u.narrow(dim, -2, 2).double()
    expected = elasticity.reference.products(last, last, element)
    assert relative_error(products.narrow(dim, -1, 1), expected.narrow(dim, -1, 1)) < 1e-5


@pytest.mark.parametrize("axes", ["x", "z"])
@pytest.mark.parametrize(("shape", "dim"), SCALAR_SHAPES, ids=str)
def test_finite_differences(shape, dim, axes):
    def derivative(u):
        return pf.FiniteDifferences(**on_unit_spacing(u))(u, axes)

    assert_ends_agree(derivative, shape, dim, reach=dim // 2)


def test_gelu():
    z = with_random_ends((PAST + 99,), 0, 99)
    assert relative_error(ends(gelu(z, "cpu"), 0, 99), exact_gelu(ends(z, 0, 99).double())) < 1e-5


def test_spectral_layer_in_blocks():
    weight = torch.randn(32, 1, 40, 2)
    assert_ends_agree(pf.ops.spectral_conv, (PAST // 32 // 4096 + 2, 32, 4096), 0, [weight], backward=False)


def test_dropout():
    x = with_random_ends((PAST + 4096,), 0, 4096)
    factors = dropout(x, 0.5)[PAST:] / x[PAST:]
    assert factors.unique().tolist() == [0, 2]
    assert abs(factors.mean() - 1) < 0.1


def test_bounds():
    center, scale = (with_random_ends((1, 1, PAST + 99), 2, 99) for _ in range(2))
    upper = memory.empty(center.shape, center)  # it takes the lower bound first, for want of room for both
    band_kernels.bounds(center, center, scale, torch.full((1, 1, 1), 3.0), upper, upper)
    assert relative_error(ends(upper, 2, 99), ends(center, 2, 99).double() + 3 * ends(scale, 2, 99)) < 1e-5


def test_sums_and_counts():
    y, lower = (with_random_ends((1, 1, PAST + 99), 2, 99) for _ in range(2))
    tails = ends(y, 2, 99)
    points, covered, *_, squares = band_sums(lower, y, y, y, None, None)[0, 0].tolist()
    assert (points, points - covered) == (PAST + 99, (tails < ends(lower, 2, 99)).sum())
    assert squares == pytest.approx(tails.double().square().sum().item(), rel=1e-6)
    counts, zero = torch.zeros(1, 2, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    add_histogram(counts, y[0], zero, zero, 30)  # the bins are [0, 2) and [2, ∞]
    below, above = int((tails < 0).sum()), int((tails >= 2).sum())
    assert counts.tolist() == [[PAST + 99 - below - above, above]]
