"""A basis's tables on the GPU, already split for exact products and padded to whole tiles."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils.threads import in_new_thread
from picp_fast.ops import constants
from picp_fast.ops.spectral.basis import Basis
from picp_fast.ops.triton_math import PADDING, split_table


class Axis(NamedTuple):
    analysis: Tensor  # a row per wave, summed over points
    synthesis: Tensor  # a row per point, summed over waves
    slots: Tensor  # `(2, PADDING)`: where the spectrum keeps +k and -k; -1 if nowhere
    highest: int


def tables(basis: Basis, x: Tensor) -> tuple[Axis, ...]:
    return constants.used_on(x, _cached(basis, x.device))


@lru_cache(maxsize=64)
def _cached(basis: Basis, device: torch.device) -> tuple[Axis, ...]:
    return in_new_thread(lambda: tuple(_build(basis, axis, device) for axis in range(len(basis.grid))))


def _build(basis: Basis, axis: int, device: torch.device) -> Axis:
    highest, slots = basis.highest(axis), np.full((2, PADDING.value), -1, dtype=np.int32)
    if axis == len(basis.grid) - 1:
        waves = basis.last_table()
    else:
        waves = basis.leading_tables(axis).swapaxes(0, 1).reshape(2 * highest + 2, -1)  # cos and sin in turn
        slots[0, : highest + 1] = basis.slots(axis)[highest:]
        slots[1, 1 : highest + 1] = basis.slots(axis)[:highest][::-1]
    arrays = split_table(waves), split_table(waves.T), slots
    analysis, synthesis, on_device = (torch.from_numpy(array).to(device) for array in arrays)
    return Axis(analysis, synthesis, on_device, highest)
