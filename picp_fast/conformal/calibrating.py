"""The one path from samples to q: batches, their evidence, its scores, a store, and a quantile."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils import provenance
from picp_fast._utils.files import PathLike
from picp_fast._utils.hashes import weights_hash
from picp_fast._utils.inputs import mapped
from picp_fast.conformal.binding import Binding, described
from picp_fast.conformal.calibration import Calibration, scores_of
from picp_fast.conformal.correction import fit_beta
from picp_fast.conformal.engine.batch import Batch
from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.engine.run import Run
from picp_fast.conformal.engine.samples import Indexed, Samples
from picp_fast.conformal.engine.scores import Scores
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.filter_fitting import fit_filter
from picp_fast.conformal.guarantees import Pooling
from picp_fast.conformal.labels import labels_of, ratios_of
from picp_fast.conformal.leakage import Leakage
from picp_fast.conformal.observer import Device
from picp_fast.conformal.options import Options
from picp_fast.conformal.probe import Probe
from picp_fast.conformal.shapes import Shapes
from picp_fast.conformal.tuning import Tuning

FindQ = Callable[[Pooling, Scores, Tensor | None], Tensor]
"""(pooling, the scores, the tuning scores for a guarantee with its own `quantile`) -> q."""


class Calibrating:
    """One call of `calibrate`. Its steps are `split`, `tune`, `score` and `finish`."""

    def __init__(
        self, options: Options, alphas: Sequence[Rational], run: Run, device: Device, allow_identical: bool
    ) -> None:
        self._options, self._alphas, self._run = options, alphas, run
        self._descriptions, self._weights = described(options), weights_hash(options.model)
        self._leakage = Leakage(options.model, allow_identical)
        self._observer, self._pooling = options.observer(), Pooling(options.guarantee)
        self._observer.device = device or self._observer.device
        is_tied = self._pooling.is_custom or self._pooling.is_pointwise
        self._observer.shapes = Shapes(learns=True, needs_one_grid=is_tied and options.quantity is None)
        self._tuning_hashes: np.ndarray | None = None
        self._tuning_scores: Tensor | None = None
        self._probe: Probe | None = None

    def split(
        self, samples: Samples, given: Samples | None, kind: str, checkpoint: PathLike | None
    ) -> tuple[Samples, Indexed | None]:
        """The calibration and the tuning samples. All processes, and a checkpoint, must be of this call."""
        run, alphas = self._run, [*map(str, self._alphas)]
        settings = self._descriptions | {"kind of predictor": kind, "alpha": alphas, "model": self._weights}
        run.group.require_same(settings)
        tuning = None if given is None else run.indexed(given)
        if tuning is None and (self._options.method.tunes or self._options.correct):
            tuning, samples = run.indexed(samples).split(min(self._alphas))
            if tuning is None:
                warnings.warn(
                    "too few samples to tune, so the band is the standard one: at least max(50, 5 / alpha) "
                    "must remain after a quarter is set apart. Pass more samples, or `tuning=`.",
                    stacklevel=3,
                )
        if checkpoint is not None:
            counts = [len(part.ids) if isinstance(part, Indexed) else None for part in (tuning, samples)]
            run.resume_from(checkpoint, settings | {"number of samples": counts})
        run.expect(samples, *[] if tuning is None else [tuning])
        return samples, tuning

    def tune(self, samples: Indexed | None, may_be_trained_on: bool) -> None:
        """Fits all of the band but q: the filter, the centre, the scale, and a joint promise's sizes."""
        options, observer, sources = self._options, self._observer, self._observer.sources
        if samples is None:
            self._scale = options.method.fit(None)
            return
        check = (lambda batch: None) if may_be_trained_on else self._leakage.refuse_trained_on
        tuning = Tuning(self._run, observer, samples, self._alphas[0], options.guarantee, check)
        if options.physics is not None and (options.correct or getattr(options.method, "filters", False)):
            observer.sources = replace(sources, quantity=None)  # the filter is the whole solution's
            observer.sources = replace(sources, filter=fit_filter(tuning, options.correct))
        if options.correct:
            observer.sources = replace(observer.sources, beta=fit_beta(tuning))
        self._scale, self._tuning_hashes = options.method.fit(tuning), tuning.hashes
        if self._pooling.is_custom:
            self._tuning_scores = tuning.gather(self._pooled)["scores"].nan_to_num(0, torch.inf, -torch.inf)
        elif self._pooling.is_joint and tuning.shape[0] > 1:
            sizes = tuning.gather(self._pooled)["scores"].cpu().double().mean((0, 2))
            sizes = sizes.where((sizes > 0) & sizes.isfinite(), 1.0)
            self._pooling = Pooling(options.guarantee, None, tuning.agreed(tuple(sizes.tolist())))
        tuning.close()

    def score(self, samples: Samples) -> Scores:
        """Runs the model on the calibration samples, and stores the scores that the guarantee pools."""
        options, observer = self._options, self._observer

        def work(batch: Batch, evidence: Evidence) -> Columns:
            self._probe = self._probe or self._probe_of(batch, evidence.field)
            self._pooling = self._pooling.around(observer.prescribed)
            return self._pooled(evidence)

        store, batches = self._run.fill("scores", samples, lambda b: observer.observe(b, partial(work, b)))
        scores = Scores(store, self._run.group)
        # What follows needs no model, so it also runs on the batches whose scores a checkpoint holds.
        for batch in batches:
            observer.shapes.check(batch.y.shape[1:], batch.indices)
            self._leakage.note(batch)
            weights = options.ratio and ratios_of(options.ratio, observer.placed(batch.x), batch.indices)
            labels = options.groups and labels_of(options.groups, observer.placed(batch.x), batch.indices)
            scores.note(batch.ids, batch.has_gaps and options.quantity is None, weights, labels)
        scores.device = observer.agree(self._run.group)
        return scores

    def finish(self, scores: Scores, find_q: FindQ, channel_names: provenance.ChannelNames | None) -> Binding:
        observer, group, tuning = self._observer, self._run.group, self._tuning_hashes
        shapes = observer.shapes
        sources = observer.sources
        pooling = self._pooling.around(observer.prescribed)
        q = find_q(pooling.on_any_grid() if shapes.vary else pooling, scores, self._tuning_scores)
        self._leakage.refuse_repeats(tuning, group)
        uses_estimate = sources.beta is not None or getattr(self._scale, "uses_estimate", True)
        calibration = Calibration(
            scale=self._scale,
            beta=sources.beta,
            between_quantiles=self._options.between_quantiles,
            q=q,
            shape=shapes.shape,
            prescribed=None if shapes.vary else observer.prescribed,
            fields=scores.count,
            tuning_fields=0 if tuning is None else len(tuning),
            weights=self._weights,
            filter=sources.filter if uses_estimate else None,
            sizes=pooling.sizes,
            groups=tuple(scores.labels),
            points=shapes.points if shapes.vary else None,
            channel_names=channel_names,
            tuning_hashes=None if tuning is None else torch.from_numpy(np.sort(tuning)),
        )
        probe = self._probe
        if not all(group.gather(probe is not None)):  # a process without samples borrows one
            probe = group.first(probe and probe.to("cpu"))
        binding = Binding(calibration, self._descriptions, probe and probe.to(scores.device))
        binding.bind(self._options)
        group.wait()  # no checkpoint is removed until all have finished
        return binding

    def _pooled(self, evidence: Evidence) -> Columns:
        scores = scores_of(evidence, self._scale, self._options.between_quantiles)
        return self._pooling.pool(scores, evidence.mask, evidence.weights)

    def _probe_of(self, batch: Batch, evidence: Evidence) -> Probe:
        """On the batch's first sample, for which the model has just run, unless its prediction was given."""
        sample = self._observer.placed(batch.rows(0, 1).x), evidence.prediction[:1]
        outputs = [t[:1] for t in (evidence.low, evidence.prediction, evidence.high) if t is not None]
        known = {"model": torch.cat(outputs, 1)} if batch.prediction is None else {}
        return Probe.of(mapped(sample, lambda values: values.detach().clone()), known)
