"""The banded product against a dense one."""

import numpy as np
import pytest
import torch

import picp_fast as pf
from picp_fast.ops import banded
from tests.support import assert_matches_reference, relative_error


def product(dense, x, dim):
    rows, columns = dense.nonzero()
    matrix = banded.from_entries(dense[rows, columns], rows, columns, dense.shape, x.dtype, x.device)
    return banded.multiply(matrix, x, dim)


def scattered(rows, width):
    """Some rows are empty."""
    random = np.random.default_rng(0)
    return random.normal(size=(rows, width)) * (random.random((rows, width)) < 2 / width)


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize("rows", [3, 16, 53])
def test_product_and_gradient(device, dim, rows):
    x = torch.randn(2, 19, 54)
    for dense in (
        scattered(rows, x.shape[dim]),
        np.eye(rows, x.shape[dim]) - 2 * np.eye(rows, x.shape[dim], 1),
    ):
        expected = (x.double().movedim(dim, -1) @ torch.tensor(dense).T).movedim(-1, dim)
        assert relative_error(product(dense, x.to(device), dim), expected) < 1e-6
    assert_matches_reference(lambda x: product(dense, x, dim), [x[:1]], device)


def test_second_derivatives_strides_and_an_empty_batch(device):
    def gradient(x):
        return torch.autograd.grad(product(scattered(5, 4), x.mT, 2).pow(3).sum(), x, create_graph=True)[0]

    assert_matches_reference(gradient, [torch.randn(2, 4, 3)], device)
    assert product(scattered(5, 4), torch.ones(0, 4, device=device), 1).shape == (0, 5)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_threads(set_threads, dim):
    set_threads(3)
    x = torch.randn(7, 131, 131)
    dense = scattered(70, x.shape[dim])
    for name in pf.ops.instruction_sets():
        with pf.ops.instruction_set(name):
            assert relative_error(product(dense, x, dim), product(dense, x.double(), dim)) < 1e-6
