"""An error estimate for equations in time: carry the residual forward by viscosity alone, and accelerate."""

from collections.abc import Callable

import torch
from torch import Tensor

from picp_fast.ops.dispatch import widened


def march(defects: Tensor, decay: Tensor, late: Tensor | float) -> Tensor:
    """The e with (e_n - e_n-1) + decay · (late · e_n + (1 - late) · e_n-1) = defects_n, and e_0 = 0.

    `defects` is (batch, steps, *grid). `decay` and `late` are given for each wave of its `rfftn`.
    """
    axes = tuple(range(2, defects.ndim))
    gain = 1 / (1 + late * decay)
    spectra, kept = torch.fft.rfftn(defects, dim=axes).mul_(gain), (1 - (1 - late) * decay) * gain
    for step in range(1, spectra.shape[1]):
        spectra[:, step : step + 1] += kept * spectra[:, step - 1 : step]
    return torch.fft.irfftn(spectra, defects.shape[2:], dim=axes)


def accelerate(correction: Callable[[Tensor | None], Tensor], cycles: int) -> Tensor:
    """About the e whose `correction` is zero, by Anderson's method, for each sample on its own.

    Adding corrections one after another diverges once advection matters. So each cycle starts from the
    combination of all earlier guesses whose combined correction is least. The first guess, None, is zero.
    """
    guess = correction(None)
    targets, corrections = [guess.flatten(1)], [guess.flatten(1)]
    for _ in range(1, cycles):
        corrections.append(correction(guess).flatten(1))
        targets.append(guess.flatten(1) + corrections[-1])
        history = widened(torch.stack(corrections, 1))
        gram = history @ history.mT
        diagonal = gram.diagonal(0, 1, 2)
        diagonal.mul_(1 + 1e-6).add_(1e-200)  # corrections may be parallel, or zero
        weights = torch.linalg.solve_ex(gram, torch.ones_like(diagonal)).result
        weights = (weights / weights.sum(1, keepdim=True)).to(guess.dtype).to(guess.device)
        guess = (weights[:, None] @ torch.stack(targets, 1)).view(guess.shape)
    return guess
