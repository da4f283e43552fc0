"""Finds calibration samples that are not new: those that were trained on, tuned on, or given twice."""

from collections.abc import Iterable
from itertools import product, repeat
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from picp_fast._utils import provenance
from picp_fast._utils.checks import FieldError, refuse_samples
from picp_fast._utils.group import ALONE, Group
from picp_fast._utils.hashes import bytes_of, sample_hashes
from picp_fast._utils.watch import reachable
from picp_fast.conformal.engine.batch import Batch
from picp_fast.conformal.engine.samples import STREAM_IDS
from picp_fast.conformal.engine.table import first_rows

_FEWEST_VALUES = 8  # smaller samples may well be equal by chance
_WAY_OUT = "If your data really hold such repeats, pass allow_identical=True (--allow-identical)"


def hashes_of(batch: Batch) -> np.ndarray:
    """64 bits for each sample, from its x and y. They are read at the speed of memory."""
    digest: Any = xxhash.xxh3_64_intdigest  # of one tensor's row, with the hash so far as its seed
    hashes: Iterable[int] = repeat(0)
    for values in *batch.inputs, batch.y:
        hashes = map(digest, bytes_of(values).reshape(len(values), -1), hashes)
    return np.fromiter(hashes, np.uint64, len(batch.y)).view(np.int64)


class Leakage:
    """Knows what the model, and any that it calls, was trained on. With `is_allowed` it finds nothing."""

    def __init__(self, model: object, is_allowed: bool = False) -> None:
        self._is_allowed = is_allowed
        self._records = [] if is_allowed else provenance.records(reachable(model))
        self._batches: list[tuple[np.ndarray, np.ndarray]] = []  # ids and hashes

    def trained_on(self, batch: Batch) -> Tensor:
        """For each sample, whether a model was trained to give its y, or one time step of it."""
        found, forms = torch.zeros(len(batch.y), dtype=torch.bool), [batch.y]
        if self._records and batch.mask is not None:
            forms.append(batch.y.where(batch.mask.to(batch.y.device), torch.nan))
        for record, y in product(self._records, forms):
            for width in {y.shape[1], *record["channels"]}:
                if (steps := y.shape[1] // width) and width * y.shape[2:].numel() >= _FEWEST_VALUES:
                    hashes = sample_hashes(y[:, : steps * width].reshape(-1, width, *y.shape[2:]))
                    found |= torch.isin(hashes, record["hashes"]).view(len(y), steps).any(1)
        return found

    def refuse_trained_on(self, batch: Batch) -> None:
        if self._records:
            problem = (
                "is one that the model was trained on or validated on, or holds a time step that it was "
                f"trained on, so the bands would be too narrow: calibrate on other samples. {_WAY_OUT}"
            )
            refuse_samples(self.trained_on(batch), batch.indices, problem)

    def note(self, batch: Batch) -> None:
        """Of calibration samples."""
        self.refuse_trained_on(batch)
        size = sum(values.shape[1:].numel() for values in (*batch.inputs, batch.y))
        if not self._is_allowed and size >= _FEWEST_VALUES:
            self._batches.append((batch.ids, hashes_of(batch)))

    def refuse_repeats(self, tuning: np.ndarray | None, group: Group) -> None:
        """Among the samples that all processes have noted, and with the `tuning` samples' hashes."""
        if not (batches := [batch for own in group.gather(self._batches) for batch in own]):
            return
        ids, hashes = map(np.concatenate, zip(*batches, strict=True))
        first = first_rows([ids], ALONE)[0]
        indices, earlier = (ids[first] % STREAM_IDS).tolist(), dict[int, int]()
        tuned = set() if tuning is None else set(tuning.tolist())
        for index, hash_ in zip(indices, hashes[first].tolist(), strict=True):
            if hash_ in tuned:
                problem = "is also among the tuning samples, so the bands would be too narrow"
                raise FieldError(index, f"{problem}. {_WAY_OUT}")
            if hash_ in earlier:
                problem = f"is identical to sample {earlier[hash_]}, and the promise needs independent ones"
                raise FieldError(index, f"{problem}: look for copies, or for rows never written. {_WAY_OUT}")
            earlier[hash_] = index
