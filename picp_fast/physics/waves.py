"""Spectral derivatives of a 2D flow on a periodic grid."""

from functools import lru_cache

import torch
from torch import Tensor

from picp_fast.ops.dispatch import capturing, transforms_active, unobserved
from picp_fast.physics.grid import Extent, lines


class Waves:
    """The wavenumbers of `rfft2` on a periodic grid."""

    def __init__(self, grid: torch.Size, extent: Extent, like: Tensor) -> None:
        self.grid, numbers, odd = grid, [], []
        for line, frequencies in zip(
            lines(grid, "cell", extent), (torch.fft.fftfreq, torch.fft.rfftfreq), strict=True
        ):
            k = 2 * torch.pi * frequencies(line.points, line.spacing, dtype=like.dtype, device=like.device)
            numbers.append(k)
            # The slope of the shortest wave of an even axis vanishes at every point.
            odd.append(k * (2 * torch.arange(len(k), device=like.device) != line.points))
        self.squared = numbers[0][:, None] ** 2 + numbers[1] ** 2
        dx, dy = torch.broadcast_tensors(1j * odd[0][:, None], 1j * odd[1])
        stream = torch.where(self.squared > 0, 1 / self.squared, 0)
        self._factors = dy * stream, dx, -dx * stream, dy

    def advection(self, spectra: Tensor) -> Tensor:
        """v · grad ω at the points, from the spectra of ω."""
        vx, slope_x, vy, slope_y = (torch.fft.irfft2(spectra * factor, self.grid) for factor in self._factors)
        return torch.addcmul(vx * slope_x, vy, slope_y)


def waves_for(extent: Extent, u: Tensor) -> Waves:
    if not unobserved(u) or capturing(u) or transforms_active():
        return Waves(u.shape[2:], extent, u)
    return _kept_waves(u.shape[2:], extent, u.dtype, u.device)


@lru_cache(maxsize=8)
def _kept_waves(grid: torch.Size, extent: Extent, dtype: torch.dtype, device: torch.device) -> Waves:
    with torch.inference_mode(False):  # a later call may train
        return Waves(grid, extent, torch.empty(0, dtype=dtype, device=device))
