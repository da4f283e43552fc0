"""Tensors of more than 2³¹ elements, where a 32-bit offset would wrap: `make test-large`.

Inputs and cotangents are zero but for their ends along one axis, and so take almost no memory. The reference
runs on the ends alone. At most one large result is alive at a time.
"""

import ctypes
import math
import mmap
import os

import pytest
import torch

import picp_fast as pf
from tests.support import relative_error

pytestmark = pytest.mark.large
PAST = 1 << 31


def ends(tensor, dim, length):
    return torch.cat([tensor.narrow(dim, start, length) for start in (0, -length)], dim)


def with_random_ends(shape, dim, length):
    block = mmap.mmap(-1, 4 * math.prod(shape), flags=mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(block, dtype=torch.float32).view(shape)
    block.madvise(mmap.MADV_HUGEPAGE)  # reading then maps the system's one huge page of zeros
    for start in 0, -length:
        tensor.narrow(dim, start, length).normal_()
    return tensor


def assert_ends_agree(function, shape, dim, parameters=(), reach=0):
    """Compares the value and all gradients. A point sees others up to `reach` away along `dim`."""
    length = 1 if dim == 0 else 8
    x = with_random_ends(shape, dim, length)
    inputs = [t.requires_grad_() for t in (x, *parameters)]
    small = [t.detach().double().requires_grad_() for t in (ends(x, dim, length + 2 * reach), *parameters)]
    y = function(*inputs)
    assert max(x.numel(), y.numel()) > PAST
    cotangent, edge = with_random_ends(y.shape, dim, length), torch.autograd.graph.get_gradient_edge(y)
    y = ends(y.detach(), dim, length + 2 * reach)
    dx, *others = torch.autograd.grad([edge], inputs, [cotangent])

    with pf.backend("reference"):
        expected = function(*small)
    gradients = torch.autograd.grad(expected, small, ends(cotangent, dim, length + 2 * reach).double())
    actual = y, ends(dx, dim, length + 2 * reach), *others
    assert max(map(relative_error, actual, [expected, *gradients])) < 1e-5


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


def on_unit_spacing(u):
    return [float(points) for points in u.shape[2:]]


@pytest.mark.parametrize(("shape", "dim"), [*SCALAR_SHAPES, ((1, 1, PAST + 99), 2)], ids=str)
def test_diffusion(shape, dim):
    def residual(u):
        k = with_ones(u)
        return pf.Diffusion(k, extent=on_unit_spacing(u))(None, u)

    assert_ends_agree(residual, shape, dim, reach=dim // 2)


def with_ones(u):
    """Ones on the grid of `u`. If they are many, they are one small piece of memory, mapped over and over."""
    if (count := math.prod(u.shape[2:])) < 1 << 26:
        return u.new_ones(u.shape[2:])
    libc, piece = ctypes.CDLL(None), 1 << 26
    block, file = (
        mmap.mmap(-1, -(-4 * count // piece) * piece, flags=mmap.MAP_PRIVATE),
        os.memfd_create("ones"),
    )
    os.write(file, torch.ones(piece // 4).numpy())
    ones, shared_and_fixed = torch.frombuffer(block, dtype=torch.float32), mmap.MAP_SHARED | 0x10
    for start in range(ones.data_ptr(), ones.data_ptr() + len(block), piece):
        libc.mmap(ctypes.c_void_p(start), ctypes.c_size_t(piece), mmap.PROT_READ, shared_and_fixed, file, 0)
    os.close(file)
    return ones[:count].view(u.shape[2:])


@pytest.mark.parametrize(
    ("shape", "dim"), [((1030, 2, 1024, 1024), 0), ((1, 3, 1400, 1024, 512), 2)], ids=str
)
def test_elasticity(shape, dim):
    def residual(u):
        extent = [points - 1.0 for points in u.shape[2:]]
        return pf.Elasticity(with_ones(u), boundary=pf.Neumann(), extent=extent)(None, u)

    assert_ends_agree(residual, shape, dim, reach=dim // 2)


@pytest.mark.parametrize("axes", ["x", "z"])
@pytest.mark.parametrize(("shape", "dim"), SCALAR_SHAPES, ids=str)
def test_finite_differences(shape, dim, axes):
    def derivative(u):
        return pf.FiniteDifferences(extent=on_unit_spacing(u))(u, axes)

    assert_ends_agree(derivative, shape, dim, reach=dim // 2)
