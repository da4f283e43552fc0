"""What is kept of the tuning fields once the model has seen them, and the `Tuning` that is made of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from picp_fast._utils.group import Group
from picp_fast.conformal.arithmetic import per_channel
from picp_fast.conformal.evidence import Evidence, Observed, Sources
from picp_fast.conformal.fitting.sketch import Sampling, Sketch
from picp_fast.conformal.fitting.tuning import Tuning
from picp_fast.conformal.masks import filled
from picp_fast.conformal.methods import Auto, Method, factors_for
from picp_fast.conformal.streaming.ledger import Ledger
from picp_fast.conformal.streaming.table import Columns


def sketch_of(batch: Observed, sampling: Sampling, method: Method, correct: bool) -> Columns:
    """For a built-in method. Only the map of errors needs more than a sample of the points."""
    factors = factors_for(method, batch.evidence)
    names = {"points", "counts", "prediction", "truth", *factors} - {"map"}
    names |= {"estimate", "moments"} if correct else set()
    names |= {"low", "high"} if batch.evidence.quantiles else set()
    if isinstance(method, Auto):
        names |= {"whole error", *["whole estimate"] * correct, *["whole mask"] * (batch.mask is not None)}
    sketch = Sketch(batch, sampling, sorted(names))
    return {name: sketch.column(name) for name in sketch.names}


@dataclass(frozen=True)
class SketchedTuning(Tuning):
    """Every process has all the sketches. Whole errors stay where they are."""

    ledger: Ledger = field(kw_only=True)
    shape: tuple[int, ...] = field(kw_only=True)
    sources: Sources = field(kw_only=True)
    sampling: Sampling = field(kw_only=True)

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def _sources(self) -> Sources:
        return self.sources

    @property
    def _group(self) -> Group:
        return self.ledger.group

    @cached_property
    def _sampling(self) -> Sampling:
        return self.sampling

    @cached_property
    def _gathered(self) -> Columns:
        return {}

    def _column(self, name: str) -> Tensor:
        if name not in self._gathered:
            self._gathered[name] = self.ledger.gather(name)
        return self._gathered[name]

    def _has(self, name: str) -> bool:
        return self.ledger.has(name)

    def _sizes(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        for block in self.ledger.blocks():
            error = self.ledger.read(block, "whole error")
            if self.beta is None:
                size = error.abs()
            else:
                estimate = self.ledger.read(block, "whole estimate")
                size = torch.addcmul(error, estimate, per_channel(self.beta, error), value=-1).abs_()
            mask = self.ledger.read(block, "whole mask") if "whole mask" in block.layout else None
            yield filled(size, mask, 0), mask
            self.ledger.group.poll()


def whole_of(batch: Observed) -> Columns:
    """For a user's method or guarantee, which may read anything."""
    evidence, truth, mask = batch
    low, high = evidence.quantiles or (None, None)
    parts = {"prediction": evidence.prediction, "spread": evidence.spread, "low": low, "high": high}
    parts |= {"x": evidence.x, "truth": truth, "indices": torch.tensor(evidence.indices)}
    parts["mask"] = torch.ones_like(truth, dtype=torch.bool) if mask is None else mask
    return {name: values for name, values in parts.items() if values is not None}


def whole_batches(ledger: Ledger, sources: Sources, batch_size: int) -> list[Observed]:
    columns = {name: ledger.gather(name).split(batch_size) for name in sorted(ledger.layouts[0])}
    batches = []
    for parts in zip(*columns.values(), strict=True):
        part = dict(zip(columns, parts, strict=True))
        known = part.get("spread"), (part["low"], part["high"]) if "low" in part else None
        evidence = Evidence(part["x"], part["prediction"], part["indices"].tolist(), sources, *known)
        batches.append(Observed(evidence, part["truth"], None if part["mask"].all() else part["mask"]))
    return batches
