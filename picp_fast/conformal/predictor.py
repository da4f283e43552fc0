"""Split conformal prediction around any model."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from picp_fast._utils import provenance
from picp_fast._utils.files import PathLike
from picp_fast._utils.group import Group
from picp_fast._utils.hashes import fingerprint
from picp_fast._utils.inputs import as_tensor, tensors_in
from picp_fast._utils.watch import reachable
from picp_fast.conformal import engine, storage
from picp_fast.conformal.band import Band
from picp_fast.conformal.binding import Binding, described
from picp_fast.conformal.calibrating import Calibrating
from picp_fast.conformal.calibration import Calibration, outline_of
from picp_fast.conformal.diagnostics import Diagnostics, diagnose
from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.evaluation import Test, evaluate
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.exporting import export_band
from picp_fast.conformal.guarantees import Guarantee, Pooling, as_guarantee
from picp_fast.conformal.labels import labels_of, of_groups, warn_of_infinity
from picp_fast.conformal.levels import Levels
from picp_fast.conformal.methods import Method, as_method
from picp_fast.conformal.metrics import Metrics
from picp_fast.conformal.models import Model, device_of, history_of
from picp_fast.conformal.observer import Device
from picp_fast.conformal.options import Options
from picp_fast.physics import Physics, from_latest_state

# A mesh with so many times more or fewer points than any calibration sample is not like them.
_SIZE_MARGIN = 4


class ConformalPredictor:
    """Puts an error band around a model's predictions, with a guarantee of how much it covers.

        predictor = pf.ConformalPredictor(model, alpha=0.1).calibrate(x, y)
        band = predictor.predict(x_new)  # on average, 90% of the true values lie inside

    `calibrate` measures the model's errors on samples whose solution is known, and sizes the band by them.
    The guarantee holds if the calibration samples and the new ones come from the same distribution, and the
    model was trained on neither. It holds whatever `physics` returns: wrong physics only costs width.

    Args:
        model: any callable from (samples, ...) to (samples, channels, *grid), or None if each call brings
            its `prediction`.
        physics: the equation, as a callable `(x, u) -> residual`. It can make the band much narrower.
        alpha: the share that the band may miss: 0.1 for 90%. Of several, the first is the default, and the
            one tuned for.
        method: where the band is wide and where narrow. "auto" finds that by itself, and "standard" has one
            width. Or "normalized", "picp", "picp-normalized", "cqr", "multigrid", or a `Method`.
        guarantee: what is covered: "marginal" (1 - α of the points, on average), "pointwise" (each fixed
            point), "simultaneous" (all points at once), `Fraction(gamma)`, or a `Guarantee`.
        lam: the weight of the raw residual in the method "picp". None tunes it. A number turns "auto" into
            "picp", and a method without a residual ignores it.
        correct: whether to also move the band toward the truth, by the equation's estimate of the error.
        quantity: `quantity(x, u)` gives (samples, k) numbers, such as a peak or a drag. The band is then for
            those, and not for the solution.
        side: "upper" or "lower" gives that bound alone, and tighter. The other is infinite.
        groups: `groups(x)` gives an integer for each sample. The guarantee then holds within each group.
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
        *,
        quantity: Callable[[Any, Tensor], Tensor] | None = None,
        side: str = "both",
        groups: Callable[[Any], Tensor] | None = None,
    ) -> None:
        self.model, self.correct = model, bool(correct)
        self.physics: Physics | None = from_latest_state(physics, history_of(model))
        self.method, self.guarantee = as_method(method, lam), as_guarantee(guarantee)
        self.quantity, self.side, self.groups = quantity, side, groups
        self._alphas = engine.exact_alphas(alpha)
        self._binding: Binding | None = None
        self._options.observer()
        if groups is not None and not self._has_one_q:
            raise ValueError(f"a {self._kind} has no groups: make one predictor for each group")

    @property
    def alphas(self) -> tuple[float, ...]:
        """The levels that were asked for. The first is the default."""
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
        batch is `(x, y)` or `{"x": x, "y": y}`, of tensors or NumPy arrays, and x may be a dict of them.
        Samples may differ in size, as meshes do. A mapping may hold "point_weights", such as areas.

        Args:
            mask: the points that count. A mapping may hold its own.
            prediction: stands in for the model. A mapping may hold it too.
            tuning: other samples, such as `(x, y)`, to fit the band's shape on. By default about a quarter
                is set apart for that.
            allow_identical: whether equal samples are real draws. Otherwise one that equals another, a tuning
                sample or a training sample is refused.
            batch_size: by default 32 samples, and fewer of large ones.
            device: where batches go. By default that of the model's weights.
            memory_limit: bytes for the stored scores. The rest goes to a temporary file.
            spill_folder: where that file is. By default $TMPDIR, or the system's folder for large files.
            distributed: whether all processes of the default group make this call, and share the samples.
            checkpoint: a folder from which the same call resumes, if this one is cut short.
            progress: called as `progress(samples so far, all samples or None)`, for this process's share.
        """
        self.method, self.guarantee = as_method(self.method), as_guarantee(self.guarantee)  # if set since
        group, mask = Group(distributed, device or device_of(self.model)), as_tensor(mask)
        with engine.Run(group, progress, memory_limit, spill_folder) as run:
            samples, given = engine.samples_of(x, y, batch_size, mask, prediction, group), None
            if tuning is not None:
                is_shared = mask is not None and (y is None or mask.ndim < y.ndim or len(mask) == 1)
                given = engine.samples_of(tuning, None, batch_size, mask if is_shared else None, None, group)
            names = self._checked_names(tuning, self._checked_names(x))
            if hasattr(source := provenance.source_of(x), "check_for_calibration"):
                source.check_for_calibration(needs_even_grid=hasattr(self.physics, "positions"))

            steps = Calibrating(self._options, self._alphas, run, device, allow_identical)
            samples, apart = steps.split(samples, given, self._kind, checkpoint)
            steps.tune(apart, may_be_trained_on=given is not None)
            state: dict[str, Any] = {}
            self._binding = steps.finish(steps.score(samples), partial(self._find_q, state=state), names)
            self._restore(state)
        return self

    def predict(self, x: Any, alpha: float | None = None, *, prediction: Tensor | None = None) -> Band:
        """The predictions for a batch of inputs, with their bands. It needs no truth.

        It raises if the model, the physics or the method has changed since the calibration.

        Args:
            x: the inputs, (samples, ...), or a dict of them.
            alpha: another level, with no new calibration.
            prediction: the model's output for `x`, if you have it already.
        """
        level, prediction = self._level(alpha), as_tensor(prediction)
        x = prediction if x is None else as_tensor(x)
        if isinstance(x, Tensor):
            engine.check_prediction(prediction, x.shape[0])
        elif not tensors_in(x):
            raise TypeError(f"x must be a tensor (samples, ...), or a dict of them, got {type(x).__name__}")
        with self._bound.checked(self._options) as observer:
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
        """The band's coverage and width on test samples, which neither trained nor calibrated it.

        The arguments are those of `calibrate` and `predict`. The samples stream, and none is kept.
        """
        with engine.Run(Group(distributed, device or device_of(self.model)), progress) as run:
            test = self._test(x, device, [self._level(alpha)], self.groups)
            if distributed:
                run.group.require_same({"calibration": fingerprint(self.calibration.q), "alpha": test.alphas})
            return evaluate(test, run, engine.samples_of(x, y, batch_size, mask, prediction, run.group))

    def diagnose(
        self,
        x: engine.Data,
        y: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        prediction: Tensor | None = None,
        groups: Callable[[Any], Tensor] | None = None,
        batch_size: int | None = None,
        device: Device = None,
    ) -> Diagnostics:
        """Like `evaluate`, but it also finds where the band is weak, and whether the physics helps.

        Print the result. `groups(x)` gives an integer for each sample, to see the coverage in each regime.
        """
        with engine.Run(Group()) as run:
            samples = run.indexed(engine.samples_of(x, y, batch_size, mask, prediction))
            test = self._test(x, device, self._alphas, groups or self.groups)
            return diagnose(test, run, samples, self.guarantee, self.summary())

    def export(self, path: PathLike, example: Tensor, alpha: float | None = None) -> None:
        """Write the model with its band as one ONNX file or torch program, which runs without this package.

        `path` ends in `.onnx` or `.pt2`, and `example` is a batch of inputs. The file takes any batch size,
        and returns `prediction`, `center`, `lower` and `upper`. A band that needs a solver, or any Python
        for each new sample, is refused.
        """
        level = self._level(alpha)
        with self._bound.checked(self._options, "the predictor") as observer:
            if not self._has_one_q or self.groups is not None or self.model is None:
                raise ValueError("only a band with its model, and one q for all samples, can be exported")
            export_band(observer, self.calibration, self._levels[level], as_tensor(example), path)

    def summary(self) -> str:
        """What was calibrated, and what tuning chose, in words."""
        return self.calibration.summary(self.method, self.guarantee, self._alphas, self.physics is not None)

    def save(self, path: PathLike) -> None:
        """Write the calibration, its options and a built-in equation to a safetensors file. Not the model."""
        probe = self._bound.synthetic_probe(self._options)
        stored = storage.Stored(self._alphas, self._options.stored, self.calibration, self._state(), probe)
        storage.write(path, self._kind, stored)

    @classmethod
    def load(cls, path: PathLike, model: Model | None, **code: Any) -> Self:
        """The saved predictor, for the `model` that it was calibrated with. Another model is refused.

        A file holds no code. If an argument, such as `physics` or `quantity`, held a function or a class
        of yours, pass it again by that name.
        """
        if "physics" in code:
            code["physics"] = from_latest_state(code["physics"], history_of(model))
        stored = storage.read(path, cls._kind, code)
        predictor = cls(model, alpha=stored.alphas, **stored.options)  # type: ignore[arg-type]
        predictor._binding = Binding(stored.calibration, described(predictor._options), stored.probe)
        with predictor._binding.checked(predictor._options, str(path)):
            predictor._restore(stored.state)
        return predictor

    @property
    def _bound(self) -> Binding:
        if self._binding is None:
            raise RuntimeError("the predictor is not calibrated: call calibrate(x, y) first")
        return self._binding

    def _test(self, data: engine.Data, device: Device, alphas: Sequence[Rational], groups: Any) -> Test:
        self._checked_names(data, self.calibration.channel_names)
        with self._bound.checked(self._options) as shared:
            observer = copy(shared)
        observer.device = device or observer.device
        return Test(observer, self.calibration, self._band, alphas, groups)

    def _checked_names(self, data: engine.Data, *known: provenance.ChannelNames | None) -> Any:
        trained = [record["channel_names"] for record in provenance.records(reachable(self.model))]
        return provenance.checked_channel_names(data, [*known, *trained])

    def _level(self, alpha: float | None) -> Rational:
        return self._alphas[0] if alpha is None else engine.exact_alphas(alpha)[0]

    # What the predictors for samples that are not exchangeable replace.

    _kind, _has_one_q = "ConformalPredictor", True

    @property
    def _options(self) -> Options:
        methods = self.method, self.guarantee, self.correct
        return Options(self.model, self.physics, *methods, self.quantity, self.side, self.groups)

    def _find_q(
        self, pooling: Pooling, scores: engine.Scores, tuning: Tensor | None, state: dict[str, Any]
    ) -> Tensor:
        """It fills `state`, for `_restore`."""
        levels = state["levels"] = Levels.of(pooling, scores, self._alphas, tuning)
        q = torch.stack([levels[alpha] for alpha in self._alphas])
        return q if self.groups is not None else q[:, 0]

    def _band(self, evidence: Evidence, alpha: Rational) -> Band:
        calibration, q = self.calibration, self._threshold(evidence, alpha)
        if calibration.points is not None:
            (fewest, most), size = calibration.points, evidence.field.prediction.shape[2:].numel()
            if not fewest / _SIZE_MARGIN < size < most * _SIZE_MARGIN:
                warn_of_infinity(
                    f"these samples have {size} points, and the calibration's {fewest} to {most}"
                )
                q = torch.full_like(q, math.inf)
        return outline_of(evidence, calibration.scale, calibration.between_quantiles).band(q)

    def _threshold(self, evidence: Evidence, alpha: Rational) -> Tensor:
        """q, as (samples or 1, channels) or (samples or 1, channels, *grid)."""
        q = self._levels[alpha]
        if self.groups is not None:
            q = of_groups(q, self.calibration.groups, labels_of(self.groups, evidence.x, evidence.indices))
        if alpha not in self._alphas and q.isposinf().any():
            warn_of_infinity(f"there are too few calibration samples for alpha={float(alpha):g}")
        return q

    def _state(self) -> dict[str, Any]:
        return self._levels.state()

    def _restore(self, state: dict[str, Any]) -> None:
        self._pooling = Pooling(self.guarantee, self.calibration.prescribed, self.calibration.sizes)
        if "levels" in state:
            self._levels: Levels = state["levels"]
        else:  # before version 3, a file held no other levels
            own = {"alphas": self._alphas, "regions": [self.calibration.q[:, None]]}
            self._levels = Levels.restored(self._pooling, **state or own)
