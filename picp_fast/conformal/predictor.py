"""Split conformal prediction around any model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from picp_fast.conformal.band import Band, Metrics, band_around, measure
from picp_fast.conformal.checks import refuse_fields
from picp_fast.conformal.data import Batch, Batches, batches, split
from picp_fast.conformal.guarantees import Guarantee, as_guarantee
from picp_fast.conformal.methods import Method, Physics, ResidualScale, Scale, Tuning, as_method
from picp_fast.conformal.ranks import exact, exact_alphas

Device = torch.device | str | None


@dataclass(frozen=True)
class Calibration:
    """What `calibrate` found."""

    scale: Scale
    q: Tensor  # (levels, channels), or (levels, channels, *grid)
    shape: torch.Size  # of one field: (channels, *grid)
    fields: int  # that the quantile saw
    tuning_fields: int


class _Predicted(NamedTuple):
    x: Tensor
    prediction: Tensor
    truth: Tensor
    indices: Sequence[int]

    def copy(self) -> "_Predicted":
        """To keep: a loader, or a model in a CUDA graph, may refill the same tensors."""
        return _Predicted(self.x.clone(), self.prediction.clone(), self.truth.clone(), self.indices)


class ConformalPredictor:
    """Error bands for `model`, any callable from (fields, ...) to (fields, channels, *grid).

    The promise of `guarantee` holds if calibration and new fields are exchangeable, and the model was
    trained on neither. It holds whatever `physics` returns: wrong physics only costs width.

    Args:
        physics: a callable `(x, u) -> residual`.
        alpha: the allowed miscoverage, or several. The first is the default, and the one tuned for.
        method: "standard", "picp", "auto" for the narrower of the two, or a `Method`.
        guarantee: "marginal", "pointwise", "simultaneous", `Fraction(gamma)`, or any `Guarantee`.
        lam: the weight of the raw residual in PI-CP's scale. None tunes it.
    """

    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        physics: Physics | None = None,
        alpha: float | Sequence[float] = 0.1,
        method: str | Method = "auto",
        guarantee: str | Guarantee = "marginal",
        lam: float | None = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"model must be a callable x -> prediction, got {type(model).__name__}")
        if not (physics is None or callable(physics)):
            raise TypeError(f"physics must be a callable (x, u) -> residual, got {type(physics).__name__}")
        self.model, self.physics = model, physics
        self._alphas = exact_alphas(alpha)
        self._method = as_method(method, physics, lam)
        self._guarantee = as_guarantee(guarantee)
        self._calibration: Calibration | None = None

    @property
    def calibration(self) -> Calibration:
        if self._calibration is None:
            raise RuntimeError("the predictor is not calibrated: call calibrate(x, y) first")
        return self._calibration

    def calibrate(
        self,
        x: Tensor | Batches,
        y: Tensor | None = None,
        *,
        tuning: tuple[Tensor, Tensor] | Batches | None = None,
        batch_size: int = 32,
        device: Device = None,
    ) -> Self:
        """Find q from tensors `x` and `y`, or from an iterable of `(x, y)` or `{"x": x, "y": y}` batches.

        A method that fits anything does so on `tuning`, or else on about a quarter of these fields, which
        the quantile then never sees. Batches go to `device`: by default a module's own.
        """
        data: Iterable[Batch] = batches(x, y, batch_size)
        apart: Iterable[Batch] | None = None
        if tuning is not None:
            apart = batches(tuning, None, batch_size)  # type: ignore[arg-type]
        elif self._method.tunes:
            # The split depends on the count. An iterable may refill one buffer, so its batches are copied.
            held = [b if y is not None else Batch(b.x.clone(), b.y.clone(), b.indices) for b in data]
            apart, data = split(held, min(self._alphas))

        with _inference(self.model):
            tuned = [batch.copy() for batch in self._run(apart or (), device)]
            scale = self._method.fit(self.physics, self._tuning(tuned) if tuned else None)
            tuning_scores = _scores(scale, tuned) if tuned else None
            scores = _scores(scale, self._run(data, device, tuned[0].truth.shape[1:] if tuned else None))
            q = self._guarantee.quantile(scores, self._alphas, tuning_scores)
        self._calibration = Calibration(
            scale, q, scores.shape[1:], len(scores), sum(len(batch.indices) for batch in tuned)
        )
        return self

    def predict(self, x: Tensor, alpha: float | None = None) -> Band:
        """The bands of a batch, at one of the calibrated levels."""
        level = self._level(alpha)
        with _inference(self.model):
            x = x.to(self._device(None))
            return self._band(x, self._predict(x, self.calibration.shape), range(len(x)), level)

    def evaluate(
        self,
        x: Tensor | Batches,
        y: Tensor | None = None,
        *,
        alpha: float | None = None,
        batch_size: int = 32,
        device: Device = None,
    ) -> Metrics:
        """Coverage and width on test fields, which are given as to `calibrate`."""
        level = self._level(alpha)
        with _inference(self.model):
            predicted = self._run(batches(x, y, batch_size), device, self.calibration.shape)
            bands = ((self._band(b.x, b.prediction, b.indices, level), b.truth) for b in predicted)
            return measure(bands, float(self._alphas[level]), self.calibration.fields)

    def _level(self, alpha: float | None) -> int:
        wanted = self._alphas[0] if alpha is None else exact(alpha, "alpha")
        if wanted not in self._alphas:
            raise ValueError(
                f"alpha={alpha} was not calibrated: expected one of {[*map(float, self._alphas)]}"
            )
        return self._alphas.index(wanted)

    def _device(self, device: Device) -> Device:
        if device is None and isinstance(self.model, nn.Module):
            return next((parameter.device for parameter in self.model.parameters()), None)
        return device

    def _predict(self, x: Tensor, shape: torch.Size | None) -> Tensor:
        prediction = self.model(x)
        if not isinstance(prediction, Tensor) or prediction.is_complex():
            found = getattr(prediction, "dtype", type(prediction).__name__)
            raise TypeError(f"the model must return a tensor of real numbers, got {found}")
        if shape is not None and prediction.shape[1:] != shape:
            raise ValueError(
                f"expected fields of shape {tuple(shape)}, got {tuple(prediction.shape[1:])}: "
                "a calibration holds for one grid only"
            )
        return prediction.to(torch.promote_types(prediction.dtype, torch.float32))

    def _run(
        self, data: Iterable[Batch], device: Device, shape: torch.Size | None = None
    ) -> Iterator[_Predicted]:
        device = self._device(device)
        for x, y, indices in data:
            x = x.to(device)
            prediction = self._predict(x, shape)
            if prediction.shape != y.shape:
                raise ValueError(
                    f"y must have the prediction's shape {tuple(prediction.shape)}, got {tuple(y.shape)}"
                )
            truth = y.to(prediction.device, torch.promote_types(y.dtype, prediction.dtype))
            for values, name in ((prediction, "prediction"), (truth, "y")):
                if not values.sum().isfinite():  # a quick look first
                    refuse_fields(~values.isfinite(), indices, f"has a NaN or an infinity in its {name}")
            shape = prediction.shape[1:]
            yield _Predicted(x, prediction, truth, indices)

    def _tuning(self, tuned: Sequence[_Predicted]) -> Tuning:
        x, prediction, truth, parts = zip(*tuned, strict=True)
        indices = [index for part in parts for index in part]
        return Tuning(
            torch.cat(x), torch.cat(prediction), torch.cat(truth), indices, self._alphas[0], self._guarantee
        )

    def _band(self, x: Tensor, prediction: Tensor, indices: Sequence[int], level: int) -> Band:
        q = self.calibration.q[level]
        q = q.view(*q.shape, *[1] * (prediction.ndim - 1 - q.ndim))
        return band_around(prediction, q, _positive(self.calibration.scale, x, prediction, indices))


def _positive(scale: Scale, x: Tensor, prediction: Tensor, indices: Sequence[int]) -> Tensor:
    size = scale(x, prediction)
    if size.numel() and not size.min() > 0:
        problem = "has a scale that is NaN or not positive: check its prediction, and its residual or σ"
        refuse_fields(~(size > 0).expand_as(prediction), indices, problem)
    return size


def _scores(scale: Scale, data: Iterable[_Predicted]) -> Tensor:
    """|truth - prediction| / scale, as (fields, channels, *grid) with each channel contiguous."""
    parts = []
    for x, prediction, truth, indices in data:
        scores = scale.fused_score(x, prediction, truth) if isinstance(scale, ResidualScale) else None
        if scores is None:
            scores = (truth - prediction).abs_().div_(_positive(scale, x, prediction, indices))
        if scores.sum().isnan():
            refuse_fields(scores.isnan(), indices, "has a NaN score: check its residual")
        parts.append(scores.transpose(0, 1))
    return torch.cat(parts, 1).transpose(0, 1)


@contextmanager
def _inference(model: object) -> Iterator[None]:
    """No gradients, and a module in eval mode. Each submodule gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()] if isinstance(model, nn.Module) else []
    try:
        if isinstance(model, nn.Module):
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:  # parents come first, so children have the last word
            if module.training != training:
                module.train(training)
