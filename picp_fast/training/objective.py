"""What training minimises: a loss against the data, and perhaps the residual of an equation.

A residual has units of its own, and its gradient grows as the grid is refined or the equation gets stiffer.
So only the direction of that gradient is kept, and it gets the length of the loss's. To weigh the residual's
channels against each other, each is divided by its size for a reference error: a wave added to the truth.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from picp_fast._utils.group import ALONE
from picp_fast._utils.interrupts import without_gradients
from picp_fast.ops import deferred
from picp_fast.physics import Physics
from picp_fast.training.batch import Batch
from picp_fast.training.losses import check_shapes, norms, pinball, relative_l2, zeroed
from picp_fast.training.statistics import Fitting
from picp_fast.training.transforms import Chain, FillMissing, Normalize

Loss = Callable[[Tensor, Tensor], Tensor]

REFERENCE_SIZE = 0.05  # in standard deviations of each channel
REFERENCE_WAVES = 4  # along each axis: about the scale of a trained model's errors
_ROUNDING = 1e-4


class Objective:
    """`samples` are a few training samples. They give the channels' sizes, and try the user's functions."""

    @without_gradients
    @deferred.at_once()
    def __init__(
        self,
        loss: Loss | None,
        physics: Physics | None,
        quantiles: Sequence[float] | None,
        samples: Iterable[Batch],
    ) -> None:
        self.loss, self.physics, self.quantiles = loss, physics, quantiles
        self.copies = len(quantiles) if quantiles else 1
        self.name = "loss" if loss is not None else "pinball loss" if quantiles else "relative L2"
        self.description: dict[str, str | None] = {"loss": None, "physics": None}
        if loss is None and physics is None:
            return
        probes = list(samples)
        fitting = Fitting(Chain(sizes := Normalize()), probes[0].y, "y")
        for probe in probes:
            fitting.add(probe.y, probe.indices)
        fitting.finish(ALONE)
        self.amplitudes = REFERENCE_SIZE * sizes.std.to(probes[0].y)
        # Code cannot be compared with a checkpoint's, but what it gives can.
        if loss is not None:
            values = (self.errors(self._repeated(self._reference(probe.y)), probe) for probe in probes)
            self.description["loss"] = _described(loss, "loss", torch.cat([*values]))
        if physics is not None:
            pairs = (self._reference_residual(probe, self._reference(probe.y)) for probe in probes)
            counted = torch.cat([residual[counts].abs() for residual, counts in pairs])
            self.description["physics"] = _described(physics, "residual", counted)

    def errors(self, prediction: Tensor, batch: Batch) -> Tensor:
        """Each sample's loss against its y."""
        check_shapes(prediction, batch.y, self.copies)
        mask = None if batch.mask is None else self._repeated(batch.mask)
        prediction, truth = zeroed(prediction, mask), zeroed(batch.y, batch.mask)
        if self.loss is None:
            if self.quantiles is None:
                return relative_l2(prediction, truth, batch.point_weights)
            return pinball(prediction, truth, self.quantiles, batch.point_weights)
        value = self.loss(prediction, truth)
        if not isinstance(value, Tensor) or value.shape[:1] not in ((), truth.shape[:1]):
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"loss must return a tensor: one number, or one for each sample. Got {found}")
        _refuse_if_detached(value, prediction, "loss")
        return value.reshape(len(truth), -1).mean(1) if value.ndim else value.expand(len(truth))

    def penalties(self, prediction: Tensor, batch: Batch) -> Tensor:
        """For each sample, a term whose gradient lowers the residual, and is as long as that of the loss."""
        u = prediction.detach().requires_grad_()
        of_loss, of_residual = (
            torch.autograd.grad(term(u, batch).sum(), u)[0].flatten(1) for term in (self.errors, self._size)
        )
        direction = functional.normalize(of_residual, eps=torch.finfo(u.dtype).tiny)
        return norms(of_loss) * (direction * prediction.flatten(1)).sum(1)

    def _size(self, prediction: Tensor, batch: Batch) -> Tensor:
        """The norm of each sample's residual, with each channel relative to that of the reference error."""
        with torch.no_grad():
            reference, counts = self._reference_residual(batch, self._reference(batch.y))
            reference = reference.where(counts, 0)
            largest = reference.abs().amax(2, keepdim=True)  # squares would overflow in some units
            sizes = largest * torch.linalg.vector_norm(reference / largest, dim=2, keepdim=True)
            counts, sizes = counts & (sizes > 0), sizes.where(sizes > 0, 1)
        median = prediction.chunk(self.copies, 1)[self.copies // 2]
        residual = self._residual(batch.x if batch.is_complete else _filled(batch.x), median)
        _refuse_if_detached(residual, prediction, "physics")
        return norms(residual.where(counts, 0) / sizes)

    def _reference_residual(self, batch: Batch, u: Tensor) -> tuple[Tensor, Tensor]:
        """And where it counts: where it stays the same if the missing values are guessed differently."""
        if batch.is_complete:
            residual = self._residual(batch.x, u)
            return residual, torch.ones_like(residual, dtype=torch.bool)
        x = batch.x
        if isinstance(x, Tensor):
            is_unknown = x.isnan()
            if batch.mask is not None and x.shape[2:] == u.shape[2:]:
                is_unknown |= ~batch.mask.any(1, keepdim=True)
            x = _disturbed(_filled(x), is_unknown)
        residual = self._residual(_filled(batch.x), _filled(u))
        change = (self._residual(x, _disturbed(_filled(u), u.isnan())) - residual).abs()
        return residual, change <= _ROUNDING * residual.abs().mean(2, keepdim=True)

    def _residual(self, x: Any, u: Tensor) -> Tensor:
        """As (samples, channels, points)."""
        assert self.physics is not None
        residual = self.physics(x, u)
        if not isinstance(residual, Tensor) or residual.shape[:1] != u.shape[:1]:
            found = tuple(residual.shape) if isinstance(residual, Tensor) else type(residual).__name__
            raise TypeError(f"physics must return a residual for each sample, shaped like y. Got {found}")
        return residual.reshape(len(u), residual.shape[1] if residual.ndim == u.ndim else 1, -1)

    def _reference(self, y: Tensor) -> Tensor:
        """y with the reference error. Its phase moves from channel to channel, as it would in time."""
        phases = torch.arange(y.shape[1], dtype=y.dtype, device=y.device)[:, None] + 0.5
        error = self.amplitudes
        for size in y.shape[2:]:
            step = 2 * math.pi * min(REFERENCE_WAVES / size, 1 / 4)
            wave = math.sqrt(2) * torch.sin(
                step * torch.arange(size, dtype=y.dtype, device=y.device) + phases
            )
            error = error[..., None] * wave.view(len(wave), *[1] * (error.ndim - 1), size)
        return y + error

    def _repeated(self, values: Tensor) -> Tensor:
        """Once for each quantile."""
        return values if self.copies == 1 else torch.cat([values] * self.copies, 1)


def _filled(values: Any) -> Any:
    """Equations may refuse NaN, and it would reach the gradients."""
    return FillMissing().encode(values).nan_to_num() if isinstance(values, Tensor) else values


def _disturbed(values: Tensor, where: Tensor) -> Tensor:
    """Irregularly, so that no stencil cancels it, and upward, so that a coefficient stays positive."""
    largest = values.abs().amax(tuple(range(2, values.ndim)), keepdim=True)
    points = torch.arange(values.shape[2:].numel(), device=values.device).view(values.shape[2:])
    return values + where * largest * (100 + 37 * points**2 % 101) / 1000


def _described(function: object, name: str, values: Tensor) -> str:
    mean = values.cpu().double().mean().item()
    if not math.isfinite(mean):
        raise ValueError(
            f"the {name} is not finite for a prediction close to y. With a mask, a loss sees zeros outside "
            "it, and a residual counts only where it reads no point outside it"
        )
    return f"{getattr(function, '__qualname__', type(function).__name__)}, which gives {mean:.4g} on a probe"


def _refuse_if_detached(value: Tensor, prediction: Tensor, name: str) -> None:
    if prediction.requires_grad and not value.requires_grad:
        raise TypeError(f"{name} gives no gradient: compute it from the prediction with torch's operations")
