import math

import numpy as np
import pytest
import torch

from picp_fast.ops.band import band_sums, bounds
from tests.ops.support import special
from tests.support import on_reference

GRIDS = [(), (5,), (3, 37), (4099,)]  # a tail of lanes, and more than one stretch


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_bounds_enclose_the_exact_ones_closely_however_they_broadcast(grid, device):
    (low, gap), ones = torch.randn(2, 2, 3, *grid), [1] * len(grid)
    partly = (2, 1, *grid[:1], *ones[1:])
    for scale_shape, q_shape in [((), (1, 3, *ones)), (low.shape, (2, 3, *ones)), (partly, (1, 3, *grid))]:
        high, scale, q = low + gap.abs(), torch.rand(scale_shape) + 0.1, torch.randn(q_shape)
        lower, upper = (b.cpu().double() for b in bounds(*(t.to(device) for t in (low, high, scale, q))))
        radius = q.double() * scale
        for margin, size in (low - radius - lower, low.abs()), (upper - high - radius, high.abs()):
            assert (margin > 0).all()
            assert (margin < 2.0**-19 * (size + radius.abs())).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of overflow
def test_zeros_infinities_and_nan_round_as_the_reference_does(device):
    low, q = special(2 * 300, torch.float32).view(2, 3, 1, 100)
    low[0, 0, 0], q[q.abs() == torch.finfo().max] = math.nan, 2
    actual = bounds(*(t.to(device) for t in (low, low, torch.ones(()), q)))
    expected = on_reference(bounds, low, low, torch.ones(()), q)
    torch.testing.assert_close([t.cpu() for t in actual], [*expected], rtol=0, atol=0, equal_nan=True)


def test_the_reference_sums_by_hand():
    lower, upper, prediction, y = torch.tensor([[0.0, 0, 3, 9], [2, 1, 1, 9], [1, 1, 1, 9], [2, 4, 2, 0]])[
        :, None, None
    ]
    mask, interior = torch.tensor([[[1, 1, 1, 0]]]).bool(), torch.tensor([0, 1, 1, 1]).bool()
    assert on_reference(band_sums, lower, upper, prediction, y, mask, interior).tolist() == [
        [[3, 1, 2, 0, 3, 5, 4, 11, 24]]
    ]


@pytest.mark.sampled
@pytest.mark.parametrize("unit", [1e-30, 1e30])
@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_sums_match_the_reference_in_any_units(grid, unit, device):
    tensors, mask = [*torch.randn(4, 2, 3, *grid) * unit], torch.rand(2, 3, *grid) < 0.7
    hidden = [tensors[0], tensors[1].masked_fill(~mask, math.inf), *tensors[2:]]
    for operands in (*tensors, None, None), (*hidden, mask, None), (*hidden, mask, torch.rand(grid) < 0.5):
        actual = band_sums(*(t if t is None else t.to(device) for t in operands))
        expected = on_reference(band_sums, *(t.double() for t in operands[:4]), *operands[4:])
        np.testing.assert_allclose(actual.cpu(), expected, rtol=1e-6)


def test_a_fields_sums_depend_on_neither_the_threads_nor_the_batch(set_threads):
    tensors = torch.randn(4, 3, 1, 50_001)
    set_threads(1)
    alone = band_sums(*tensors[:, 1:2], None, None)
    set_threads(5)
    assert torch.equal(band_sums(*tensors, None, None)[1:2], alone)
