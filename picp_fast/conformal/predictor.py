"""Split conformal prediction around any model."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

from torch import Tensor

from picp_fast._utils.files import PathLike
from picp_fast._utils.group import Group
from picp_fast._utils.hashes import fingerprint
from picp_fast.conformal import storage
from picp_fast.conformal.band import Band
from picp_fast.conformal.calibration import Calibration, Scores
from picp_fast.conformal.diagnostics import Diagnostics, diagnose
from picp_fast.conformal.evidence import Evidence, Observed, Physics
from picp_fast.conformal.fitting.fitter import Fitter
from picp_fast.conformal.fitting.tuning import Tuning
from picp_fast.conformal.guarantees import Guarantee, as_guarantee
from picp_fast.conformal.job import Job, Progress
from picp_fast.conformal.methods import CQR, Method
from picp_fast.conformal.metrics import Metrics, field_statistics, metrics_of
from picp_fast.conformal.modules import inference, unwrapped, weights_of
from picp_fast.conformal.options import as_method, sources_for
from picp_fast.conformal.ranks import exact, exact_alphas
from picp_fast.conformal.reading.batch import Data, check_prediction
from picp_fast.conformal.reading.fields import Fields, Indexed
from picp_fast.conformal.reading.intake import fields_of
from picp_fast.conformal.runner import Device, Runner
from picp_fast.conformal.streaming.checkpoint import Checkpoint
from picp_fast.conformal.streaming.counting import Target
from picp_fast.conformal.streaming.table import MEMORY_LIMIT, Columns, Space
from picp_fast.conformal.streaming.tally import Tally, kept_of
from picp_fast.conformal.summary import describe_calibration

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
        sources = sources_for(self.method, unwrapped(model), physics, self.correct)
        self._runner = Runner(unwrapped(model), sources, isinstance(self.method, CQR))
        self._calibration: Calibration | None = None

    @property
    def alphas(self) -> tuple[float, ...]:
        """The calibrated levels. The first is the default."""
        return tuple(map(float, self._alphas))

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
        batch_size: int | None = None,
        device: Device = None,
        memory_limit: int = MEMORY_LIMIT,
        spill_folder: PathLike | None = None,
        checkpoint: PathLike | None = None,
        distributed: bool = False,
        progress: Progress | None = None,
    ) -> Self:
        """Find q from tensors `x` and `y`, from a data set of fields, or from an iterable of batches.

        A field or a batch is `(x, y)` or `{"x": x, "y": y}`. The model sees each field once.

        Args:
            mask: the points that count. A mapping may hold its own.
            prediction: stands in for the model. A mapping may hold it too.
            tuning: fields for whatever is fitted. By default about a quarter, which q then never sees.
            batch_size: by default 32 fields, and fewer of large ones.
            device: where batches go. By default a module's own.
            memory_limit, spill_folder, distributed: as for `Calibrator`.
            checkpoint: a folder from which the same call resumes, if this one is cut short.
            progress: called as `progress(fields so far, all fields or None)`, for this process's share.
        """
        with ExitStack() as stack:
            group = stack.enter_context(Group(distributed))
            stack.enter_context(inference(self.model))
            job = Job(self._runner, group, stack, device, progress, Space(memory_limit, spill_folder))
            settings = self._settings(group) if distributed or checkpoint is not None else None
            fields, apart = fields_of(x, y, batch_size, mask, prediction, group), None
            if tuning is not None:
                is_shared = mask is not None and (y is None or mask.ndim < y.ndim or len(mask) == 1)
                apart = fields_of(tuning, None, batch_size, mask if is_shared else None, None, group)
            apart, fields = self._split(job, apart, fields)
            if checkpoint is not None and settings is not None:
                sizes = [len(part.ids) if isinstance(part, Indexed) else None for part in (apart, fields)]
                run = settings | {"number of fields": sizes}
                job.checkpoint = stack.enter_context(Checkpoint(checkpoint, group, run, job.space))
            job.expect(apart, fields)

            fitter = Fitter(self.method, self.guarantee, self._alphas[0], self.correct)
            form, tuning_fields, tuning_scores = fitter.fit(job, apart)
            ledger = job.run(
                "scores", fields, lambda batch: self._kept(form.scores(batch), batch.evidence, job.prescribed)
            )
            q = self._find_q(Tally(ledger, self.guarantee, job.prescribed), tuning_scores)
            group.wait()  # no checkpoint is removed until all have finished
        assert job.shape is not None
        self._calibration = Calibration(
            **vars(form),
            q=q,
            shape=job.shape,
            prescribed=job.prescribed,
            fields=ledger.fields,
            tuning_fields=tuning_fields,
            weights=weights_of(self.model) if settings is None else settings["model"],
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
        batch_size: int | None = None,
        device: Device = None,
        distributed: bool = False,
        progress: Progress | None = None,
    ) -> Metrics:
        """Coverage and width on test fields, which are given as to `calibrate`. It keeps no field."""
        with ExitStack() as stack:
            group = stack.enter_context(Group(distributed))
            stack.enter_context(inference(self.model))
            level, fields = self._level(alpha), fields_of(x, y, batch_size, mask, prediction, group)
            if distributed:
                group.require_same({"calibration": fingerprint(self.calibration.q), "alpha": level})
            job = Job(self._runner, group, stack, device, progress, shape=self.calibration.shape)
            job.expect(fields)
            ledger = job.run("test", fields, lambda batch: {"statistics": self._statistics(batch, level)})
            return metrics_of([ledger.gather("statistics")], self.alphas[level], self.calibration.fields)

    def diagnose(
        self,
        x: Data,
        y: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        prediction: Tensor | None = None,
        batch_size: int | None = None,
        device: Device = None,
    ) -> Diagnostics:
        """`evaluate` at every level, and whether the physics helps. It holds all the fields in memory."""
        fields, calibration = fields_of(x, y, batch_size, mask, prediction), self.calibration
        with inference(self.model):
            observed = [self._runner.observe(batch, device, calibration.shape, keep=True) for batch in fields]
            levels = {
                alpha: metrics_of(
                    [self._statistics(batch, level) for batch in observed], alpha, calibration.fields
                )
                for level, alpha in enumerate(self.alphas)
            }
            return diagnose(
                Tuning(observed, self._alphas[0], self.guarantee, calibration.prescribed),
                [self._band(batch.evidence, 0) for batch in observed],
                levels,
                self.summary(),
                calibration.uses_physics,
            )

    def summary(self) -> str:
        """What was calibrated, and what tuning chose."""
        return describe_calibration(self.calibration, self.method, self.guarantee, self._alphas, self.physics)

    def save(self, path: PathLike) -> None:
        """Write the calibration, its options and a built-in equation to a safetensors file. Not the model."""
        stored = storage.Stored(self._alphas, self._options, self.calibration, self._state())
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

    @property
    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("physics", "method", "guarantee", "correct")}

    def _settings(self, group: Group) -> dict[str, Any]:
        """What all processes, and a run and its resumption, must have in common."""
        settings = {name: storage.describe(value, {}) for name, value in self._options.items()}
        settings |= {"kind of predictor": self._kind, "alpha": [*map(str, self._alphas)]}
        settings["model"] = weights_of(self.model)
        group.require_same(settings)
        return settings

    def _split(self, job: Job, tuning: Fields | None, fields: Fields) -> tuple[Fields | None, Fields]:
        """In rising order where there is a choice, so that a loader that shuffles gives the same batches."""
        if tuning is None and (self.method.tunes or self.correct):
            tuning, fields = job.indexed(fields).split(min(self._alphas))
            if tuning is None:
                warnings.warn(
                    "too few fields to tune, so the band is the standard one: at least max(50, 5 / alpha) "
                    "must remain after a quarter is set apart. Pass more fields, or `tuning=`.",
                    stacklevel=3,
                )
        return None if tuning is None else tuning.in_order(), fields.in_order()

    def _level(self, alpha: float | None) -> int:
        wanted = self._alphas[0] if alpha is None else exact(alpha, "alpha")
        if wanted not in self._alphas:
            raise ValueError(f"alpha={alpha} was not calibrated: expected one of {[*self.alphas]}")
        return self._alphas.index(wanted)

    def _band(self, evidence: Evidence, level: int) -> Band:
        return self.calibration.outline(evidence).band(self._threshold(evidence, level))

    def _statistics(self, batch: Observed, level: int) -> Tensor:
        band = self._band(batch.evidence, level)
        return field_statistics(band, batch.truth, batch.mask, self.calibration.prescribed)

    # What the predictors for fields that are not exchangeable replace.

    _kind = "ConformalPredictor"

    def _kept(self, scores: Scores, evidence: Evidence, prescribed: Tensor | None) -> Columns:
        return kept_of(scores, self.guarantee, prescribed)

    def _find_q(self, tally: Tally, tuning: Tensor | None) -> Tensor:
        return tally.quantile(Target(self._alphas), tuning)

    def _threshold(self, evidence: Evidence, level: int) -> Tensor:
        """q, as (fields or 1, channels) or (fields or 1, channels, *grid)."""
        return self.calibration.q[level, None]

    def _state(self) -> dict[str, Any]:
        return {}

    def _restore(self, state: dict[str, Any]) -> None:
        pass
