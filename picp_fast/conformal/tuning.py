"""Samples that the quantile never sees, on which a method fits its scale."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from picp_fast.conformal.engine.batch import Batch
from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.engine.run import Run
from picp_fast.conformal.engine.samples import Indexed
from picp_fast.conformal.engine.scores import gathered
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.guarantees import Guarantee
from picp_fast.conformal.leakage import hashes_of
from picp_fast.conformal.observer import OUTPUTS, Observer

T = TypeVar("T")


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
        check: Callable[[Batch], None] = lambda batch: None,
    ) -> None:
        self.alpha, self.guarantee, self.group = alpha, guarantee, run.group
        self._run, self._observer, self._samples, self._hashes = run, observer, samples, list[np.ndarray]()
        self._batches: Iterable[Batch]
        self._store, self._batches = run.fill("tuning", samples, partial(self._outputs, check))

    def __len__(self) -> int:
        return len(self._samples.ids)

    @overload
    def gather(self, function: Callable[[Evidence], Tensor]) -> Tensor: ...
    @overload
    def gather(self, function: Callable[[Evidence], Columns]) -> Columns: ...
    def gather(self, function: Callable[[Evidence], Tensor | Columns]) -> Tensor | Columns:
        """One pass: `function` of each batch's evidence, joined over all batches and processes.

        It returns a tensor that leads with the sample axis, or a dict of them. Every process gets the same.
        """
        parts, ids, first = [], [], 0
        batches, self._batches = self._batches, self._samples
        for number, batch in enumerate(batches):
            hashes, rows = hashes_of(batch), range(first, first := first + len(batch.y))
            self._hashes += [hashes] * (number == len(self._hashes))
            is_same = np.array_equal(hashes, self._hashes[number])  # a data set may draw its items anew
            result = self._observer.observe(batch, function, self._store.take(rows) if is_same else None)
            named = {"": result} if isinstance(result, Tensor) else result
            parts.append({name: values.to("cpu", copy=True) for name, values in named.items()})
            ids.append(batch.ids)
            self.group.poll()
        device = self._observer.agree(self.group)
        columns = {name: _on(values, device) for name, values in gathered(parts, ids, self.group).items()}
        return columns.get("", columns)

    def agreed(self, value: T) -> T:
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
    def shape(self) -> tuple[int, ...]:
        """(channels, *grid). It is known once a batch was read."""
        assert self._observer.shape is not None
        return self._observer.shape

    @property
    def prescribed(self) -> Tensor | None:
        """(*grid): the points whose value a boundary condition gives. Likewise."""
        return self._observer.prescribed

    @property
    def hashes(self) -> np.ndarray:
        """Of all processes' samples."""
        if not any(self.group.gather(bool(self._hashes))):
            self.gather(lambda evidence: {})
        return np.concatenate([part for parts in self.group.gather(self._hashes) for part in parts])

    def close(self) -> None:
        self._run.release(self._store)

    def _outputs(self, check: Callable[[Batch], None], batch: Batch) -> Columns:
        def outputs(evidence: Evidence) -> Columns:
            return {name: values for name in OUTPUTS if (values := getattr(evidence, name)) is not None}

        check(batch)
        return self._observer.observe(batch, outputs)


def _on(values: Tensor, device: torch.device) -> Tensor:
    """Sums in float64 stay on the CPU, since not every device has that type."""
    return values if values.dtype == torch.float64 and device.type != "cuda" else values.to(device)
