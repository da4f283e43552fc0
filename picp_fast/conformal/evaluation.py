"""A calibrated band on test samples, whose truth is known."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from picp_fast.conformal.band import Band
from picp_fast.conformal.calibration import Calibration
from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.engine.run import Run
from picp_fast.conformal.engine.samples import Samples
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.engine.table import Table
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.labels import labels_of
from picp_fast.conformal.leakage import Leakage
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
            columns["labels"] = labels_of(self.groups, evidence.x, evidence.indices)
        return columns

    def metrics(self, columns: Columns) -> dict[float, Metrics]:
        """By α."""
        known = self.calibration.fields, self.observer.sources.side, columns.get("labels")
        by_level = zip(map(float, self.alphas), columns["sums"].unbind(1), strict=True)
        return {alpha: metrics_of(sums, alpha, *known) for alpha, sums in by_level}


def evaluate(test: Test, run: Run, samples: Samples) -> Metrics:
    table, has_warned, leakage = Table(), False, Leakage(test.observer.model)
    run.expect(samples)
    for batch in run.count(samples):
        table.append(
            batch.ids,
            test.observer.observe(batch, lambda evidence: test.statistics(evidence, test.bands(evidence))),
        )
        if not has_warned and (has_warned := bool(leakage.trained_on(batch).any())):
            warnings.warn("the model was trained on some of these samples, which flatters it", stacklevel=3)
    (metrics,) = test.metrics(table.joined(run.group)).values()
    return metrics
