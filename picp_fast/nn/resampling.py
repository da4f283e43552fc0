"""A field on another grid of the same domain. Point i of N lies at i/N."""

from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from picp_fast import ops
from picp_fast._utils import private
from picp_fast.ops import banded, dispatch

_STENCIL = 4  # points of a cubic


def checked_shape(shape: Sequence[int], axes: int) -> tuple[int, ...]:
    """A user's `output_shape` as a tuple of so many sizes."""
    if (
        not isinstance(shape, Sequence)
        or len(shape) != axes
        or not all(isinstance(n, Integral) and n > 0 for n in shape)
    ):
        raise ValueError(f"expected an output_shape of {axes} positive sizes, got {shape!r}")
    return tuple(map(int, shape))


def resampled(x: Tensor, shape: Sequence[int], periodic: bool) -> Tensor:
    """x `(batch, channels, *grid)` on a grid of this `shape`.

    A periodic field keeps its Fourier series. Any other would ring at its ends, and gets local cubics.
    """
    for axis, (size, wanted) in enumerate(zip(dispatch.shape_of(x)[2:], shape, strict=True), start=2):
        if size != wanted and periodic:
            lines = x.movedim(axis, -1)
            identity = torch.eye(1, 2, dtype=x.dtype, device=x.device).expand(1, 1, size // 2 + 1, 2)
            y = ops.spectral_conv(lines.reshape(-1, 1, size), identity, output_shape=[wanted])
            x = y.view(*lines.shape[:-1], wanted).movedim(-1, axis)
        elif size != wanted:
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            cubics = banded.Banded(*_cubics(size, wanted, wide.dtype, x.device))
            x = banded.multiply(cubics, wide, axis).to(x.dtype)
    return x.contiguous()


@private.assume_constant_result
def _cubics(size: int, wanted: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    return tuple(_lagrange_matrix(size, wanted, dtype, device))  # the compiler would look through a cache


@lru_cache(maxsize=64)
def _lagrange_matrix(size: int, wanted: int, dtype: torch.dtype, device: torch.device) -> banded.Banded:
    taps, rows = np.arange(min(_STENCIL, size)), np.arange(wanted)[:, None]
    positions = rows * size / wanted
    first = np.clip(positions.astype(int) - 1, 0, size - len(taps))
    weights = np.stack(
        [
            np.prod((positions - first - (others := taps[taps != tap])) / (tap - others), axis=1)
            for tap in taps
        ],
        1,
    )
    return banded.from_entries(
        weights, rows.repeat(len(taps), 1), first + taps, (wanted, size), dtype, device
    )
