"""The CPU's transforms fold each axis about its middle, in ways that depend on its size."""

from functools import partial

import pytest
import torch

from picp_fast.ops import native, spectral_conv
from tests.ops.support import operands
from tests.support import assert_matches_reference

block = partial(spectral_conv, gelu=True)


@pytest.fixture(params=native.instruction_sets())
def kernels(request):
    with native.instruction_set(request.param):
        yield


@pytest.mark.usefixtures("kernels")
def test_every_short_line_matches_reference():
    """Halves of less than a vector, of whole vectors, and of vectors that overlap in the middle."""
    for size in [*range(1, 20), 31, 32, 33, 34, 63, 65]:
        assert_matches_reference(block, operands(1, 2, 3, (3, size), (2, 5), block=True), "cpu")


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("grid", "modes"),
    [
        pytest.param((48, 5), (48, 2), id="quarters, with every frequency"),
        pytest.param((52, 3), (1, 2), id="quarters, with the mean alone"),
        pytest.param((52, 3), (2, 2), id="quarters, with three of their four parts"),
        pytest.param((50, 3), (9, 2), id="an even axis with no quarters"),
        pytest.param((48, 56, 3), (7, 6, 2), id="quarters on both leading axes"),
        pytest.param((5, 1, 9), (4, 1, 3), id="one point on the inner axis"),
        pytest.param((3, 161), (2, 4), id="strips of uneven width"),
        pytest.param((3, 1025), (2, 4), id="lines too long to write whole"),
        pytest.param((2051,), (3,), id="a line folded in pieces"),
        pytest.param((43, 30), (42, 3), id="more lines than one product takes"),
        pytest.param((290, 281), (4, 3), id="a slice too large to fetch whole"),
    ],
)
def test_folds_match_reference(grid, modes):
    assert_matches_reference(block, operands(2, 2, 3, grid, modes, block=True), "cpu")


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("grid", "modes"), [((4000,), (9,)), ((65, 48), (8, 5)), ((12, 17, 20), (6, 5, 4))])
def test_a_samples_bits_depend_on_neither_its_batch_nor_the_threads(set_threads, grid, modes):
    """A thread folds an axis if it has all of it, and spreads a sample's modes alone if it has a sample."""
    x, *parameters = operands(5, 8, 8, grid, modes, block=True)
    set_threads(1)
    expected = block(x, *parameters)
    for threads, samples in (3, 5), (3, 1), (7, 2):
        set_threads(threads)
        assert torch.equal(block(x[:samples], *parameters), expected[:samples])
