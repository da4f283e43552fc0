"""Split conformal prediction around any model."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Self

from torch import Tensor

from picp_fast.conformal import storage
from picp_fast.conformal.band import Band, Metrics, measure
from picp_fast.conformal.calibration import Calibration, Form, Scores, quantile
from picp_fast.conformal.data import Batch, Data, batches, check_prediction, split
from picp_fast.conformal.diagnostics import Diagnostics, diagnose
from picp_fast.conformal.evidence import Evidence, Observed, Physics
from picp_fast.conformal.guarantees import Guarantee, as_guarantee
from picp_fast.conformal.methods import CQR, Method, as_method, sources_for
from picp_fast.conformal.modules import inference, weights_of
from picp_fast.conformal.ranks import exact, exact_alphas
from picp_fast.conformal.runner import Device, Runner
from picp_fast.conformal.summary import describe_calibration
from picp_fast.conformal.tuning import Tuning
from picp_fast.files import PathLike

Model = Callable[[Tensor], Tensor]


class ConformalPredictor:
    """Error bands for `model`, any callable from (fields, ...) to (fields, channels, *grid).

    The promise of `guarantee` holds if calibration and new fields are exchangeable, and the model was
    trained on neither. It holds whatever `physics` returns: wrong physics only costs width.

    Args:
        model: None if each call brings its `prediction`.
        physics: a callable `(x, u) -> residual`.
        alpha: the allowed miscoverage, or several. The first is the default, and the one tuned for.
        method: "auto", "standard", "normalized", "picp", "picp-normalized", "cqr", "multigrid" or a `Method`.
        guarantee: "marginal", "pointwise", "simultaneous", `Fraction(gamma)`, or any `Guarantee`.
        lam: the weight of the raw residual in PI-CP's scale. None tunes it.
        correct: whether to move the centre by a tuned multiple of the error estimate.
    """

    def __init__(
        self,
        model: Model | None,
        physics: Physics | None = None,
        alpha: float | Sequence[float] = 0.1,
        method: str | Method = "auto",
        guarantee: str | Guarantee = "marginal",
        lam: float | None = None,
        correct: bool = False,
    ) -> None:
        if not (model is None or callable(model)):
            raise TypeError(f"model must be a callable x -> prediction, got {type(model).__name__}")
        self.model, self.physics, self.correct = model, physics, bool(correct)
        self.method, self.guarantee = as_method(method, lam), as_guarantee(guarantee)
        self._alphas = exact_alphas(alpha)
        sources = sources_for(self.method, model, physics, self.correct)
        self._runner = Runner(model, sources, isinstance(self.method, CQR))
        self._calibration: Calibration | None = None

    @property
    def calibration(self) -> Calibration:
        if self._calibration is None:
            raise RuntimeError("the predictor is not calibrated: call calibrate(x, y) first")
        return self._calibration

    def calibrate(
        self,
        x: Data,
        y: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        prediction: Tensor | None = None,
        tuning: Data = None,
        batch_size: int = 32,
        device: Device = None,
    ) -> Self:
        """Find q from tensors `x` and `y`, or from an iterable of `(x, y)` or `{"x": x, "y": y}` batches.

        Only the points in `mask` count, and `prediction` stands in for the model; a mapping may hold both.
        Whatever is fitted is fitted on `tuning`, or else on about a quarter of these fields, which the
        quantile then never sees. Batches go to `device`: by default a module's own.
        """
        data: Iterable[Batch] = batches(x, y, batch_size, mask, prediction)
        apart: Iterable[Batch] | None = None
        if tuning is not None:
            is_shared = mask is not None and y is not None and (mask.ndim < y.ndim or len(mask) == 1)
            apart = batches(tuning, None, batch_size, mask if is_shared or y is None else None)
        elif self.method.tunes or self.correct:
            # The split depends on the count. An iterable may refill one buffer, so its batches are copied.
            held = [batch if y is not None else batch.map(Tensor.clone, batch.indices) for batch in data]
            apart, data = split(held, min(self._alphas))
            if apart is None:
                warnings.warn(
                    "too few fields to tune, so the band is the standard one: at least max(50, 5 / alpha) "
                    "must remain after a quarter is set apart. Pass more fields, or `tuning=`.",
                    stacklevel=2,
                )

        with inference(self.model):
            tuned = list(self._runner.observe(apart or (), device, keep=True))
            observed = self._runner.observe(data, device, tuned[0].truth.shape[1:] if tuned else None)
            first = next(observed)
            prescribed = first.evidence.prescribed
            form = self._fit(Tuning(tuned, self._alphas[0], self.guarantee, prescribed) if tuned else None)
            tuning_scores = form.scores(tuned).values if tuned else None
            scores, q = self._find_q(form, chain([first], observed), prescribed, tuning_scores)
        self._calibration = Calibration(
            **vars(form),
            q=q,
            shape=tuple(scores.values.shape[1:]),
            prescribed=prescribed,
            fields=len(scores.values),
            tuning_fields=sum(len(batch.truth) for batch in tuned),
            weights=weights_of(self.model),
        )
        return self

    def predict(
        self, x: Tensor | None, alpha: float | None = None, *, prediction: Tensor | None = None
    ) -> Band:
        """The bands of a batch, at one of the calibrated levels."""
        level, x = self._level(alpha), prediction if x is None else x
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor of shape (fields, ...), got {type(x).__name__}")
        check_prediction(prediction, x)
        with inference(self.model):
            evidence = self._runner.evidence(x, prediction, range(len(x)), None, self.calibration.shape)
            return self._band(evidence, level)

    def evaluate(
        self,
        x: Data,
        y: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        prediction: Tensor | None = None,
        alpha: float | None = None,
        batch_size: int = 32,
        device: Device = None,
    ) -> Metrics:
        """Coverage and width on test fields, which are given as to `calibrate`."""
        level, data = self._level(alpha), batches(x, y, batch_size, mask, prediction)
        with inference(self.model):
            return self._measure(self._runner.observe(data, device, self.calibration.shape), level)

    def diagnose(
        self,
        x: Data,
        y: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        prediction: Tensor | None = None,
        batch_size: int = 32,
        device: Device = None,
    ) -> Diagnostics:
        """`evaluate` at every level, and whether the physics helps. It holds all the fields in memory."""
        data, calibration = batches(x, y, batch_size, mask, prediction), self.calibration
        with inference(self.model):
            observed = list(self._runner.observe(data, device, calibration.shape, keep=True))
            return diagnose(
                Tuning(observed, self._alphas[0], self.guarantee, calibration.prescribed),
                [self._band(batch.evidence, 0) for batch in observed],
                {float(alpha): self._measure(observed, level) for level, alpha in enumerate(self._alphas)},
                self.summary(),
                calibration.uses_physics,
            )

    def summary(self) -> str:
        """What was calibrated, and what tuning chose."""
        return describe_calibration(self.calibration, self.method, self.guarantee, self._alphas, self.physics)

    def save(self, path: PathLike) -> None:
        """Write the calibration, its options and a built-in equation to a safetensors file. Not the model."""
        options = {name: getattr(self, name) for name in ("physics", "method", "guarantee", "correct")}
        stored = storage.Stored(self._alphas, options, self.calibration, self._state())
        storage.write(path, self._kind, stored)

    @classmethod
    def load(cls, path: PathLike, model: Model | None, **code: Any) -> Self:
        """The saved predictor, for the `model` that it was calibrated with.

        A file holds no code. If `physics`, `method` or `guarantee` held a function or a class of yours,
        pass it again by that name.
        """
        stored = storage.read(path, cls._kind, model, code)
        predictor = cls(model, alpha=stored.alphas, **stored.options)  # type: ignore[arg-type]
        predictor._calibration = stored.calibration
        predictor._restore(stored.state)
        return predictor

    def _fit(self, tuning: Tuning | None) -> Form:
        if tuning is not None and self.correct:
            tuning = replace(tuning, beta=tuning.fit_beta())
        return Form(self.method.fit(tuning), tuning.beta if tuning else None, isinstance(self.method, CQR))

    def _level(self, alpha: float | None) -> int:
        wanted = self._alphas[0] if alpha is None else exact(alpha, "alpha")
        if wanted not in self._alphas:
            raise ValueError(
                f"alpha={alpha} was not calibrated: expected one of {[*map(float, self._alphas)]}"
            )
        return self._alphas.index(wanted)

    def _band(self, evidence: Evidence, level: int) -> Band:
        return self.calibration.outline(evidence).band(self._threshold(evidence, level))

    def _measure(self, data: Iterable[Observed], level: int) -> Metrics:
        bands = ((self._band(evidence, level), truth, mask) for evidence, truth, mask in data)
        return measure(
            bands, float(self._alphas[level]), self.calibration.fields, self.calibration.prescribed
        )

    # What the predictors for fields that are not exchangeable replace.

    _kind = "ConformalPredictor"

    def _find_q(
        self, form: Form, data: Iterable[Observed], prescribed: Tensor | None, tuning: Tensor | None
    ) -> tuple[Scores, Tensor]:
        scores = form.scores(data)
        return scores, quantile(scores, self.guarantee, self._alphas, prescribed, tuning)

    def _threshold(self, evidence: Evidence, level: int) -> Tensor:
        """q, as (fields or 1, channels) or (fields or 1, channels, *grid)."""
        return self.calibration.q[level, None]

    def _state(self) -> dict[str, Tensor]:
        return {}

    def _restore(self, state: dict[str, Tensor]) -> None:
        pass
