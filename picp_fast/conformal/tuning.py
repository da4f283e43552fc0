"""Samples that the quantile never sees, on which a method fits its scale."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import overload

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils.checks import refuse_no_samples
from picp_fast.conformal.engine.batch import Batch
from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.engine.run import Run
from picp_fast.conformal.engine.samples import Indexed
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.engine.table import Table
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.guarantees import Guarantee
from picp_fast.conformal.leakage import hashes_of
from picp_fast.conformal.observer import OUTPUTS, Observer
from picp_fast.conformal.shapes import Shape


class Tuning:
    """The samples that a `Method` fits its scale on, for the level `alpha` and for `guarantee`.

    They are read a batch at a time, on all processes. The model runs once on each, and its outputs are
    stored. `error` and `mask` bring all of them into memory; `gather` keeps only what you choose:

        largest = tuning.gather(lambda evidence: evidence.error.abs().flatten(2).amax(2))
    """

    def __init__(
        self,
        run: Run,
        observer: Observer,
        samples: Indexed,
        alpha: Rational,
        guarantee: Guarantee,
        check: Callable[[Batch], object] = lambda batch: None,
    ) -> None:
        self.alpha, self.guarantee, self.group = alpha, guarantee, run.group
        self._run, self._observer, self._samples, self._hashes = run, observer, samples, list[np.ndarray]()
        self._store, batches = run.fill("tuning", samples, lambda batch: observer.observe(batch, _outputs))
        for batch in batches:
            check(batch)
            observer.shapes.check(batch.y.shape[1:], batch.indices)  # a checkpoint may have spared the model
            self._hashes.append(hashes_of(batch))
        self._device = observer.agree(self.group)
        refuse_no_samples(len(self))

    def __len__(self) -> int:
        return len(self._samples.ids)

    @overload
    def gather(self, function: Callable[[Evidence], Tensor], every: int = 1) -> Tensor: ...
    @overload
    def gather(self, function: Callable[[Evidence], Columns], every: int = 1) -> Columns: ...
    def gather(self, function: Callable[[Evidence], Tensor | Columns], every: int = 1) -> Tensor | Columns:
        """One pass: `function` of each batch's evidence, joined over all batches and processes.

        It returns a tensor that leads with the sample axis, or a dict of them. Every process gets the same.
        `every=3` keeps every third sample, and spares the work on batches that hold none of those.
        """
        table, first, chosen = Table(), 0, set(self.ids[::every])
        for batch, hashes in zip(self._samples, self._hashes, strict=True):
            rows = range(first, first := first + len(batch.y))
            if not (kept := [row for row, id_ in enumerate(batch.ids.tolist()) if id_ in chosen]):
                continue
            is_same = np.array_equal(hashes_of(batch), hashes)  # a data set may draw its items anew
            result = self._observer.observe(batch, function, self._store.take(rows) if is_same else None)
            named = {"": result} if isinstance(result, Tensor) else result
            table.append(batch.ids[kept], {name: values[kept] for name, values in named.items()})
            self.group.poll()
        columns = {name: _on(values, self._device) for name, values in table.joined(self.group).items()}
        return columns.get("", columns)

    def agreed[T](self, value: T) -> T:
        """The first process's `value`. Processors may round differently, and all need the same scale."""
        return self.group.first(value)

    @cached_property
    def error(self) -> Tensor:
        """(samples, channels, *grid): truth - center, and zero outside the mask."""
        return self.gather(lambda evidence: evidence.error)

    @cached_property
    def mask(self) -> Tensor:
        """(samples, channels, *grid): true at the points that count."""
        return self.gather(
            lambda e: torch.ones_like(e.prediction, dtype=torch.bool) if e.mask is None else e.mask
        )

    @property
    def ids(self) -> Sequence[int]:
        """Of all processes' samples, rising, which is the order of what `gather` returns."""
        return self._samples.ids

    @property
    def shape(self) -> Shape:
        """(channels, *grid), with None on the grid's axes if the samples differ in size."""
        return self._observer.band_shape

    @property
    def prescribed(self) -> Tensor | None:
        """(*grid): the points whose value a boundary condition gives."""
        return None if None in self.shape else self._observer.prescribed

    @property
    def hashes(self) -> np.ndarray:
        """Of all processes' samples."""
        return np.concatenate([part for parts in self.group.gather(self._hashes) for part in parts])

    def close(self) -> None:
        self._run.release(self._store)


def _outputs(evidence: Evidence) -> Columns:
    return {name: values for name in OUTPUTS if (values := getattr(evidence.field, name)) is not None}


def _on(values: Tensor, device: torch.device) -> Tensor:
    """Sums in float64 stay on the CPU, since not every device has that type."""
    return values if values.dtype == torch.float64 and device.type != "cuda" else values.to(device)
