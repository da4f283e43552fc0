"""The one path from samples to q: batches, their evidence, its scores, a store, and a quantile."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils import provenance
from picp_fast._utils.files import PathLike
from picp_fast._utils.hashes import weights_hash
from picp_fast._utils.inputs import mapped
from picp_fast._utils.watch import reachable
from picp_fast.conformal import leakage
from picp_fast.conformal.binding import Binding, Parts, described
from picp_fast.conformal.calibration import Calibration, scores_of
from picp_fast.conformal.correction import fit_beta
from picp_fast.conformal.engine.batch import Batch, Inputs
from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.engine.run import Run
from picp_fast.conformal.engine.samples import Indexed, Samples
from picp_fast.conformal.engine.scores import Scores
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.filter_fitting import fit_filter
from picp_fast.conformal.guarantees import Pooling
from picp_fast.conformal.levels import labels_of
from picp_fast.conformal.observer import Observer
from picp_fast.conformal.tuning import Tuning

FindQ = Callable[[Pooling, Scores, Tensor | None], Tensor]
"""(pooling, the scores, the tuning scores for a guarantee with its own `quantile`) -> q."""


@dataclass
class Calibrating:
    """One call of `calibrate`. Its steps are `split`, `tune` and `score`, and then `finish`."""

    parts: Parts
    alphas: Sequence[Rational]
    observer: Observer
    run: Run
    allow_identical: bool

    _sizes: tuple[float, ...] | None = None
    _tuning_scores: Tensor | None = None
    _tuning_hashes: np.ndarray | None = None
    _sample: tuple[Inputs, Tensor, dict[str, Tensor]] | None = None  # the first, for the probe
    _latest: tuple[Tensor | None, Pooling] | None = None  # prescribed points, and their pooling
    _hashed: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)

    def split(
        self, samples: Samples, tuning: Samples | None, kind: str, checkpoint: PathLike | None
    ) -> tuple[Samples, Indexed | None]:
        """Sets tuning samples apart, and makes sure that processes and checkpoint are of this very call."""
        run, self._descriptions, self._weights = (
            self.run,
            described(self.parts),
            weights_hash(self.parts["model"]),
        )
        settings = dict(self._descriptions)
        settings |= {"kind of predictor": kind, "alpha": [*map(str, self.alphas)], "model": self._weights}
        run.group.require_same(settings)
        apart, self._is_tuning_given = None if tuning is None else run.indexed(tuning), tuning is not None
        if apart is None and (self.parts["method"].tunes or self.parts["correct"]):
            apart, samples = run.indexed(samples).split(min(self.alphas))
            if apart is None:
                warnings.warn(
                    "too few samples to tune, so the band is the standard one: at least max(50, 5 / alpha) "
                    "must remain after a quarter is set apart. Pass more samples, or `tuning=`.",
                    stacklevel=3,
                )
        if checkpoint is not None:
            counts = [len(part.ids) if isinstance(part, Indexed) else None for part in (apart, samples)]
            run.resume_from(checkpoint, settings | {"number of samples": counts})
        run.expect(samples, *[] if apart is None else [apart])
        return samples, apart

    def tune(self, samples: Indexed | None) -> None:
        """Fits all of the band but q: the centre, the scale, and the channels' sizes for a joint promise."""
        method, observer, sources = self.parts["method"], self.observer, self.observer.sources
        if samples is None:
            self._scale = method.fit(None)
            return
        check = (lambda batch: None) if self._is_tuning_given else self._refuse_trained_on
        tuning = Tuning(self.run, observer, samples, self.alphas[0], self.parts["guarantee"], check)
        if sources.physics is not None and (self.parts["correct"] or getattr(method, "filters", False)):
            observer.sources = replace(sources, quantity=None)  # the filter is the whole solution's
            observer.sources = replace(sources, filter=fit_filter(tuning, self.parts["correct"]))
        if self.parts["correct"]:
            observer.sources = replace(observer.sources, beta=fit_beta(tuning))
        self._scale = method.fit(tuning)
        self._tuning_hashes, pooling = tuning.hashes, Pooling(tuning.guarantee)
        if pooling.is_custom or (pooling.is_joint and tuning.shape[0] > 1):
            scores = tuning.gather(partial(self._pooled, pooling))["scores"]
            if pooling.is_custom:
                self._tuning_scores = scores.nan_to_num(0, torch.inf, -torch.inf)
            else:
                sizes = scores.cpu().double().mean((0, 2))
                self._sizes = tuning.agreed(tuple(sizes.where((sizes > 0) & sizes.isfinite(), 1.0).tolist()))
        tuning.close()

    def score(self, samples: Samples, weigh: Callable[[Inputs, Sequence[int]], Tensor] | None) -> Scores:
        """Runs the model on the calibration samples, and stores the scores that the guarantee pools."""
        observer, groups = self.observer, self.parts["groups"]

        def pooled(batch: Batch) -> Columns:
            def work(evidence: Evidence) -> Columns:
                if self._sample is None:
                    self._keep_sample(batch, evidence.field)
                return self._pooled(self._pooling(observer.prescribed), evidence)

            return observer.observe(batch, work)

        store, batches = self.run.fill("scores", samples, pooled)
        scores = Scores(store, self.run.group)
        for batch in batches:
            observer.check_shape(batch.y.shape[1:], batch.indices)  # a checkpoint may have spared the model
            has_gaps = batch.mask is not None or (
                batch.point_weights is not None and not batch.point_weights.all()
            )
            weights = weigh and weigh(observer.placed(batch.x), batch.indices)
            labels = None if groups is None else labels_of(groups, observer.placed(batch.x), len(batch.y))
            scores.note(batch.ids, has_gaps and observer.sources.quantity is None, weights, labels)
            self._refuse_trained_on(batch)
            if not self.allow_identical and leakage.can_be_told_apart(batch):
                self._hashed.append((batch.ids, leakage.hashes_of(batch)))
        scores.device = observer.agree(self.run.group)
        return scores

    def finish(self, scores: Scores, find_q: FindQ, channel_names: provenance.ChannelNames | None) -> Binding:
        observer, group, tuning = self.observer, self.run.group, self._tuning_hashes
        pooling, varies = self._pooling(observer.prescribed), None in observer.shape
        q = find_q(pooling.on_any_grid() if varies else pooling, scores, self._tuning_scores)
        leakage.refuse_repeats(self._hashed, tuning, group)
        is_estimate_used = observer.sources.beta is not None or getattr(self._scale, "uses_estimate", True)
        calibration = Calibration(
            scale=self._scale,
            beta=observer.sources.beta,
            between_quantiles=self._between_quantiles,
            q=q,
            shape=observer.shape,
            prescribed=None if varies else observer.prescribed,
            fields=scores.count,
            tuning_fields=0 if tuning is None else len(tuning),
            weights=self._weights,
            filter=observer.sources.filter if is_estimate_used else None,
            sizes=self._sizes,
            groups=tuple(scores.labels),
            points=observer.points if varies else None,
            channel_names=channel_names,
            tuning_hashes=None if tuning is None else torch.from_numpy(np.sort(tuning)),
        )
        binding, sample = Binding(calibration, self._descriptions), self._sample
        if not all(group.gather(sample is not None)):  # a process without samples borrows one
            sample = mapped(group.first(mapped(sample, Tensor.cpu)), lambda values: values.to(scores.device))
        binding.bind(self.parts, sample)
        group.wait()  # no checkpoint is removed until all have finished
        return binding

    def _pooling(self, prescribed: Tensor | None) -> Pooling:
        if self._latest is None or self._latest[0] is not prescribed:
            self._latest = prescribed, Pooling(self.parts["guarantee"], prescribed, self._sizes)
        return self._latest[1]

    def _pooled(self, pooling: Pooling, evidence: Evidence) -> Columns:
        scores = scores_of(evidence, self._scale, self._between_quantiles)
        return pooling.pool(scores, evidence.mask, evidence.weights)

    def _keep_sample(self, batch: Batch, evidence: Evidence) -> None:
        x = mapped(self.observer.placed(batch.rows(0, 1).x), lambda values: values.detach().clone())
        outputs = [t[:1] for t in (evidence.low, evidence.prediction, evidence.high) if t is not None]
        self._sample = (
            x,
            evidence.prediction[:1].clone(),
            {"model": torch.cat(outputs, 1)} if batch.prediction is None else {},
        )

    @property
    def _between_quantiles(self) -> bool:
        return bool(getattr(self.parts["method"], "between_quantiles", False))

    @cached_property
    def _records(self) -> list[provenance.Record]:
        return [] if self.allow_identical else provenance.records(reachable(self.parts["model"]))

    def _refuse_trained_on(self, batch: Batch) -> None:
        leakage.refuse_trained_on(batch, self._records)
