import random
from functools import partial

import numpy as np
import pytest

from picp_fast.ops import spectral_conv
from picp_fast.ops.spectral import blocks
from picp_fast.ops.spectral.basis import Basis
from tests.ops.support import operands
from tests.support import assert_matches_reference


def plan(size, modes):
    return blocks.cheapest(Basis((size,), (range(modes),), False))


@pytest.mark.parametrize(("rank", "periods"), blocks.PERIODS.items())
@pytest.mark.parametrize("length", [64, 320, 1024])
def test_the_longest_block_gives_every_wave_to_float32s_precision(rank, periods, length):
    basis = Basis((8 * length - 3,), (range(int(8 * periods) + 1),), False)
    shapes, table = blocks.Blocks(basis, length, rank).tables()
    waves = (table.reshape(len(table), -1, rank) @ shapes).reshape(len(table), -1)[:, :-3]
    assert np.abs(waves - basis.last_table()).max() < 1.2e-7


def test_blocks_are_for_long_lines_with_modes_to_save():
    assert [plan(*case).rank for case in [(8192, 64), (4096, 200)]] == [16, 48]
    assert [plan(*case) for case in [(8192, 4), (100, 30), (4096, 1024)]] == [None] * 3


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(12))
def test_random_lines_match_reference(device, set_threads, seed):
    rng = random.Random(seed)
    size, modes = rng.choice([(1024, 16), (1031, 25), (1500, 40), (2999, 130), (4096, 200), (7001, 17)])
    assert plan(size, modes)
    set_threads(rng.choice([1, 2, 5]))
    tensors = operands(
        rng.choice([1, 2]), rng.choice([1, 3]), rng.choice([1, 7]), (size,), (modes,), seed % 3
    )
    assert_matches_reference(partial(spectral_conv, gelu=seed % 3 > 1), tensors, device)


@pytest.mark.parametrize("sizes", [(60_013, 50), (50, 3000)])
def test_resizing_can_change_the_route(sizes):
    tensors = operands(1, 2, 2, sizes[:1], (400,), block=False)
    assert_matches_reference(partial(spectral_conv, output_shape=sizes[1:]), tensors, "cpu")
