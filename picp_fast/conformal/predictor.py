"""Split conformal prediction around any model."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from torch import Tensor

from picp_fast._utils import provenance
from picp_fast._utils.files import PathLike
from picp_fast._utils.group import Group
from picp_fast._utils.hashes import fingerprint
from picp_fast._utils.watch import reachable
from picp_fast.conformal import engine, leakage, storage
from picp_fast.conformal.band import Band
from picp_fast.conformal.binding import Binding, described, observer_of
from picp_fast.conformal.calibrating import Calibrating
from picp_fast.conformal.calibration import Calibration, outline_of
from picp_fast.conformal.diagnostics import Diagnostics, diagnose
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.guarantees import Guarantee, Pooling, as_guarantee
from picp_fast.conformal.methods import Method, as_method
from picp_fast.conformal.metrics import Metrics, metrics_of, sample_statistics
from picp_fast.conformal.models import Model
from picp_fast.conformal.observer import Device, Observer
from picp_fast.physics import Physics


class ConformalPredictor:
    """Puts an error band around a model's predictions, with a guarantee of how much it covers.

        predictor = pf.ConformalPredictor(model, alpha=0.1).calibrate(x, y)
        band = predictor.predict(x_new)  # band.lower and band.upper cover 90% of the truth

    The guarantee holds if the calibration samples and the new ones come from the same distribution, and the
    model was trained on neither. It holds whatever `physics` returns: wrong physics only costs width.

    Args:
        model: any callable from (samples, ...) to (samples, channels, *grid), or None if each call brings
            its `prediction`.
        physics: the equation, as a callable `(x, u) -> residual`. It can make the band much narrower.
        alpha: the allowed miscoverage, or several. The first is the default, and the one tuned for.
        method: what shapes the band: "auto", "standard", "normalized", "picp", "picp-normalized", "cqr",
            "multigrid", or a `Method`.
        guarantee: what is covered: "marginal" (1 - α of the points, on average), "pointwise" (each fixed
            point), "simultaneous" (all points at once), `Fraction(gamma)`, or a `Guarantee`.
        lam: the weight of the raw residual in PI-CP's scale. None tunes it.
        correct: whether to move the centre by a tuned multiple of the error estimate.
    """

    _kind = "ConformalPredictor"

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
        self._alphas = engine.exact_alphas(alpha)
        self._binding: Binding | None = None
        observer_of({"model": model} | self._options)  # what is missing is reported now

    @property
    def alphas(self) -> tuple[float, ...]:
        """The calibrated levels. The first is the default."""
        return tuple(map(float, self._alphas))

    @property
    def calibration(self) -> Calibration:
        """What `calibrate` found: q, the scale, and the numbers of samples."""
        return self._bound.calibration

    def calibrate(
        self,
        x: engine.Data,
        y: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        prediction: Tensor | None = None,
        tuning: engine.Data = None,
        allow_identical: bool = False,
        batch_size: int | None = None,
        device: Device = None,
        memory_limit: int = engine.MEMORY_LIMIT,
        spill_folder: PathLike | None = None,
        checkpoint: PathLike | None = None,
        distributed: bool = False,
        progress: engine.Progress | None = None,
    ) -> Self:
        """Size the band on samples that the model was not trained on. The model sees each once.

        They are the tensors `x` and `y`, a data set of samples, or an iterable of batches. A sample or a
        batch is `(x, y)` or `{"x": x, "y": y}`.

        Args:
            mask: the points that count. A mapping may hold its own.
            prediction: stands in for the model. A mapping may hold it too.
            tuning: samples for whatever is fitted. By default about a quarter, which q then never sees.
            allow_identical: whether equal samples are real draws. Otherwise one that equals another, a tuning
                sample or a training sample is refused.
            batch_size: by default 32 samples, and fewer of large ones.
            device: where batches go. By default a module's own.
            memory_limit, spill_folder, distributed: as for `Calibrator`.
            checkpoint: a folder from which the same call resumes, if this one is cut short.
            progress: called as `progress(samples so far, all samples or None)`, for this process's share.
        """
        self.method, self.guarantee = as_method(self.method), as_guarantee(self.guarantee)
        observer = observer_of(self._parts)
        observer.device = device or observer.device
        with engine.Run(Group(distributed, observer.device), progress, memory_limit, spill_folder) as run:
            samples, apart = engine.samples_of(x, y, batch_size, mask, prediction, run.group), None
            names = self._checked_names(x)
            if hasattr(source := provenance.source_of(x), "check_for_calibration"):
                source.check_for_calibration(needs_even_grid=hasattr(self.physics, "positions"))
            if tuning is not None:
                is_shared = mask is not None and (y is None or mask.ndim < y.ndim or len(mask) == 1)
                apart = engine.samples_of(
                    tuning, None, batch_size, mask if is_shared else None, None, run.group
                )
                self._checked_names(tuning, names)
            steps = Calibrating(self._parts, self._alphas, observer, run, allow_identical)
            samples, apart = steps.split(samples, apart, self._kind, checkpoint)
            steps.tune(apart)
            scores = steps.score(
                samples, lambda batch: self._weights(batch.x.to(observer.device), batch.indices)
            )
            state: dict[str, Any] = {}
            self._binding = steps.finish(scores, partial(self._find_q, state=state), names)
            self._restore(state)
        return self

    def predict(
        self, x: Tensor | None, alpha: float | None = None, *, prediction: Tensor | None = None
    ) -> Band:
        """The bands of a batch of inputs, at one of the calibrated levels.

        It raises if the model, the physics or the method has changed since the calibration.
        """
        level, x = self._level(alpha), prediction if x is None else x
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor of shape (samples, ...), got {type(x).__name__}")
        engine.check_prediction(prediction, x)
        with self._bound.checked(self._parts) as observer:
            return self._band(observer.evidence(x, prediction), level)

    def evaluate(
        self,
        x: engine.Data,
        y: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        prediction: Tensor | None = None,
        alpha: float | None = None,
        batch_size: int | None = None,
        device: Device = None,
        distributed: bool = False,
        progress: engine.Progress | None = None,
    ) -> Metrics:
        """Coverage and width on test samples, which are given as to `calibrate`. It keeps no sample."""
        calibration, level = self.calibration, self._level(alpha)

        def statistics(evidence: Evidence) -> engine.Columns:
            assert evidence.truth is not None
            band = self._band(evidence, level)
            return {"sums": sample_statistics(band, evidence.truth, evidence.mask, calibration.prescribed)}

        with engine.Run(Group(distributed, device or observer_of(self._parts).device), progress) as run:
            observer, records = self._observer(x, device), provenance.records(reachable(self.model))
            samples, parts, ids = engine.samples_of(x, y, batch_size, mask, prediction, run.group), [], []
            if distributed:
                run.group.require_same({"calibration": fingerprint(calibration.q), "alpha": level})
            run.expect(samples)
            for batch in run.count(samples):
                parts.append(observer.observe(batch, statistics))
                ids.append(batch.ids)
                if records and leakage.trained_on(batch.y, records).any():
                    warnings.warn(
                        "the model was trained on some of these samples, which flatters it", stacklevel=2
                    )
                    records = []
            sums = engine.gathered(parts, ids, run.group)["sums"]
        return metrics_of(sums, self.alphas[level], calibration.fields)

    def diagnose(
        self,
        x: engine.Data,
        y: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        prediction: Tensor | None = None,
        batch_size: int | None = None,
        device: Device = None,
    ) -> Diagnostics:
        """`evaluate` at every level, where the band is weak, and whether the physics helps."""
        with engine.Run(Group()) as run:
            samples = run.indexed(engine.samples_of(x, y, batch_size, mask, prediction))
            bands = {
                alpha: lambda e, level=level: self._band(e, level) for level, alpha in enumerate(self._alphas)
            }
            arguments = self._observer(x, device), samples, self.guarantee, self.calibration, self.summary()
            return diagnose(run, *arguments, bands)

    def summary(self) -> str:
        """What was calibrated, and what tuning chose, in words."""
        return self.calibration.summary(self.method, self.guarantee, self._alphas, self.physics is not None)

    def save(self, path: PathLike) -> None:
        """Write the calibration, its options and a built-in equation to a safetensors file. Not the model."""
        probe = self._bound.synthetic_probe(self._parts)
        storage.write(
            path,
            self._kind,
            storage.Stored(self._alphas, self._options, self.calibration, self._state(), probe),
        )

    @classmethod
    def load(cls, path: PathLike, model: Model | None, **code: Any) -> Self:
        """The saved predictor, for the `model` that it was calibrated with. Another model is refused.

        A file holds no code. If `physics`, `method` or `guarantee` held a function or a class of yours,
        pass it again by that name.
        """
        stored = storage.read(path, cls._kind, code)
        predictor = cls(model, alpha=stored.alphas, **stored.options)  # type: ignore[arg-type]
        predictor._binding = Binding(stored.calibration, described(predictor._parts), stored.probe)
        with predictor._binding.checked(predictor._parts, str(path)):
            predictor._restore(stored.state)
        return predictor

    @property
    def _bound(self) -> Binding:
        if self._binding is None:
            raise RuntimeError("the predictor is not calibrated: call calibrate(x, y) first")
        return self._binding

    @property
    def _options(self) -> dict[str, Any]:
        return {
            "physics": self.physics,
            "method": self.method,
            "guarantee": self.guarantee,
            "correct": self.correct,
        }

    def _observer(self, data: engine.Data, device: Device) -> Observer:
        """For test samples."""
        self._checked_names(data, self.calibration.channel_names)
        with self._bound.checked(self._parts) as observer:
            return replace(observer, device=device or observer.device, prescribed=self.calibration.prescribed)

    def _checked_names(self, data: engine.Data, *known: provenance.ChannelNames | None) -> Any:
        trained = [record["channel_names"] for record in provenance.records(reachable(self.model))]
        return provenance.checked_channel_names(data, [*known, *trained])

    def _level(self, alpha: float | None) -> int:
        if alpha is not None and engine.exact(alpha, "alpha") not in self._alphas:
            raise ValueError(f"alpha={alpha} was not calibrated: expected one of {[*self.alphas]}")
        return 0 if alpha is None else self._alphas.index(engine.exact(alpha, "alpha"))

    # What the predictors for samples that are not exchangeable replace.

    @property
    def _parts(self) -> dict[str, Any]:
        return {"model": self.model} | self._options

    def _weights(self, x: Tensor, indices: Sequence[int]) -> Tensor | None:
        return None

    def _find_q(
        self, pooling: Pooling, pools: Sequence[engine.Pool], tuning: Tensor | None, state: dict[str, Any]
    ) -> Tensor:
        """It may fill `state`, for `_restore`."""
        return pooling.quantile(pools, self._alphas, tuning=tuning)

    def _band(self, evidence: Evidence, level: int) -> Band:
        calibration = self.calibration
        outline = outline_of(evidence, calibration.scale, calibration.between_quantiles)
        return outline.band(self._threshold(evidence, level))

    def _threshold(self, evidence: Evidence, level: int) -> Tensor:
        """q, as (samples or 1, channels) or (samples or 1, channels, *grid)."""
        return self.calibration.q[level : level + 1]

    def _state(self) -> dict[str, Any]:
        return {}

    def _restore(self, state: dict[str, Any]) -> None:
        self._pooling = Pooling(self.guarantee, self.calibration.prescribed, self.calibration.sizes)
