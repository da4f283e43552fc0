"""A calibrated band on test samples, whose truth is known."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from picp_fast._utils import provenance
from picp_fast._utils.watch import reachable
from picp_fast.conformal import leakage
from picp_fast.conformal.band import Band
from picp_fast.conformal.calibration import Calibration
from picp_fast.conformal.engine.batch import Batch
from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.engine.run import Run
from picp_fast.conformal.engine.samples import Samples
from picp_fast.conformal.engine.scores import gathered
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.levels import labels_of
from picp_fast.conformal.metrics import Metrics, metrics_of, sample_statistics
from picp_fast.conformal.observer import Observer


@dataclass(frozen=True)
class Test:
    """What `evaluate` and `diagnose` share."""

    observer: Observer
    calibration: Calibration
    band: Callable[[Evidence, Rational], Band]
    alphas: Sequence[Rational]
    groups: Callable[[Any], Tensor] | None

    def bands(self, evidence: Evidence) -> list[Band]:
        return [self.band(evidence, alpha) for alpha in self.alphas]

    def statistics(self, evidence: Evidence, bands: Sequence[Band]) -> Columns:
        assert evidence.truth is not None
        known = (
            evidence.truth,
            evidence.mask,
            evidence.weights,
            self.observer.prescribed,
            evidence.sources.side,
        )
        columns = {"sums": torch.stack([sample_statistics(band, *known) for band in bands], 1)}
        if self.groups is not None:
            columns["labels"] = labels_of(self.groups, evidence.x, len(evidence.truth))
        return columns

    def metrics(self, columns: Columns) -> dict[float, Metrics]:
        """By α."""
        known = self.calibration.fields, self.observer.sources.side, columns.get("labels")
        by_level = zip(map(float, self.alphas), columns["sums"].unbind(1), strict=True)
        return {alpha: metrics_of(sums, alpha, *known) for alpha, sums in by_level}

    def trained_on(self, batch: Batch) -> Tensor:
        return leakage.trained_on(batch, self._records)

    @cached_property
    def _records(self) -> list[provenance.Record]:
        return provenance.records(reachable(self.observer.model))


def evaluate(test: Test, run: Run, samples: Samples) -> Metrics:
    parts, ids, has_warned = [], [], False
    run.expect(samples)
    for batch in run.count(samples):
        parts.append(
            test.observer.observe(batch, lambda evidence: test.statistics(evidence, test.bands(evidence)))
        )
        ids.append(batch.ids)
        if not has_warned and (has_warned := bool(test.trained_on(batch).any())):
            warnings.warn("the model was trained on some of these samples, which flatters it", stacklevel=3)
    (metrics,) = test.metrics(gathered(parts, ids, run.group)).values()
    return metrics
