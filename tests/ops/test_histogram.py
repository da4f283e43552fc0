import numpy as np
import pytest
import torch

import picp_fast as pf
from picp_fast.ops.histogram import add_histogram, keys_of, values_of
from tests.ops.support import DTYPES, VALUES


@DTYPES
def test_keys_order_as_floats_do(dtype):
    x = torch.cat([VALUES[kind](500, dtype) for kind in ("special", "any bits")])
    assert np.array_equal(values_of(keys_of(x).sort().values), np.sort(x.numpy()))


def test_the_reference_counts_by_hand():
    x = torch.tensor([[1.0, 1.25, 1.3, 2.0, 0.5], [1.5, 1.75, 1.99, -1.0, 1.0]])
    counts = torch.ones(3, 4).long()
    with pf.backend("reference"):  # the two leading bits of the fraction cut [1, 2) into quarters
        add_histogram(counts, x, keys_of(torch.ones(2)).long(), torch.tensor([2, 0]), 21)
    assert (counts - 1).tolist() == [[1, 0, 1, 2], [0, 0, 0, 0], [1, 2, 0, 0]]


@DTYPES
@pytest.mark.parametrize("kind", ["normal", "constant", "tied", "special", "any bits"])
def test_every_step_matches_the_reference(kind, dtype, device):
    width = 8 * dtype.itemsize
    for shape, shift, bits in ((5, 203), width - 8, 8), ((40, 3), width - 14, 6), ((2, 1001), 0, 16):
        x = VALUES[kind](shape[0] * shape[1], dtype).view(shape)
        lows = keys_of(x[:, 0]).long() >> min(shift + bits, 63) << min(shift + bits, 63)
        lows = lows.fill_(-(2 ** (width - 1))) if shift + bits == width else lows
        groups, expected = torch.randint(3, shape[:1]), torch.ones(3, 1 << bits).long()
        actual = expected.to(device, copy=True)
        add_histogram(actual, x.to(device), lows.to(device), groups.to(device), shift)
        with pf.backend("reference"):
            add_histogram(expected, x, lows, groups, shift)
        assert expected.sum() >= expected.numel() + len(x)
        assert torch.equal(actual.cpu(), expected)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_threads_share_rows_and_counts_pass_32_bits(threads, set_threads):
    set_threads(threads)
    x, counts = torch.rand(3, 200_001) + 1, torch.full((2, 4), 2**32 - 1)
    add_histogram(counts, x, keys_of(torch.ones(3)).long(), torch.tensor([0, 1, 0]), 21)
    expected = [((part - 1) * 4).long().flatten().bincount()[:4] for part in (x[::2], x[1])]
    assert torch.equal(counts - (2**32 - 1), torch.stack(expected))
