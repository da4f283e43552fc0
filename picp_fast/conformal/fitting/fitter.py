"""From the tuning fields to all of a band but q."""

import math
from dataclasses import dataclass, replace
from functools import cache

from torch import Tensor

from picp_fast.conformal.calibration import Form, Scores
from picp_fast.conformal.fitting.kept_tuning import SketchedTuning, sketch_of, whole_batches, whole_of
from picp_fast.conformal.fitting.sketch import Sampling
from picp_fast.conformal.fitting.tuning import Tuning
from picp_fast.conformal.guarantees import BUILT_IN, Guarantee, Simultaneous
from picp_fast.conformal.job import Job
from picp_fast.conformal.methods import CQR, Method
from picp_fast.conformal.options import NAMED
from picp_fast.conformal.ranks import Rational
from picp_fast.conformal.reading.batch import fields_at_once
from picp_fast.conformal.reading.fields import Fields
from picp_fast.conformal.scales import Blend


@dataclass(frozen=True)
class Fitter:
    method: Method
    guarantee: Guarantee
    alpha: Rational
    correct: bool

    def fit(self, job: Job, fields: Fields | None) -> tuple[Form, int, Tensor | None]:
        """The form, the number of fields, and their scores if the guarantee may use them."""
        if fields is None:
            return self._form(None), 0, None
        if type(self.method) in NAMED.values() and type(self.guarantee) in BUILT_IN:
            return self._on_sketches(job, fields)
        ledger, sources = job.run("tuning", fields, whole_of), job.runner.sources
        batches = whole_batches(
            ledger, sources, fields.batch_size or fields_at_once(math.prod(job.shape or ()))
        )
        job.release(ledger)
        form = self._form(Tuning(batches, self.alpha, self.guarantee, job.prescribed))
        return form, ledger.fields, Scores.join([*map(form.scores, batches)]).values

    def _on_sketches(self, job: Job, fields: Fields) -> tuple[Form, int, Tensor | None]:
        @cache
        def sampling() -> Sampling:
            assert job.shape is not None
            return Sampling(self.guarantee, job.shape[1:], job.prescribed, bounded=True)

        ledger = job.run(
            "tuning", fields, lambda batch: sketch_of(batch, sampling(), self.method, self.correct)
        )
        assert job.shape is not None
        tuning = SketchedTuning(
            batches=(),
            alpha=self.alpha,
            guarantee=self.guarantee,
            prescribed=job.prescribed,
            ledger=ledger,
            shape=job.shape,
            sources=job.runner.sources,
            sampling=sampling(),
        )
        form, scores = self._form(tuning), None
        assert isinstance(form.scale, Blend)
        # Processors may round differently, and all need the same scale.
        error_map = None if form.scale.error_map is None else form.scale.error_map.cpu()
        weights, error_map, beta = job.group.first((form.scale.weights, error_map, form.beta))
        scale = Blend(weights, None if error_map is None else error_map.to(ledger.device))
        form = replace(form, scale=scale, beta=beta)
        if isinstance(self.guarantee, Simultaneous):  # it needs their maxima, which the sketches hold
            error_map = None if scale.error_map is None else tuning.pick(scale.error_map[None])
            sampled = replace(form, scale=replace(scale, error_map=error_map))
            scores = sampled.outline(tuning.evidence).scores(tuning.sampled("truth"))
        job.release(ledger)
        return form, ledger.fields, scores

    def _form(self, tuning: Tuning | None) -> Form:
        if tuning is not None and self.correct:
            tuning = replace(tuning, beta=tuning.fit_beta())
        return Form(self.method.fit(tuning), tuning.beta if tuning else None, isinstance(self.method, CQR))
