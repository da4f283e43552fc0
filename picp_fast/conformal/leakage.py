"""Finds calibration samples that are not new: those that were trained on, tuned on, or given twice."""

from collections.abc import Iterable, Sequence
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
from picp_fast.conformal.engine.batch import Batch
from picp_fast.conformal.engine.samples import STREAM_IDS
from picp_fast.conformal.engine.scores import first_rows

_FEWEST_VALUES = 8  # smaller samples may well be equal by chance
_WAY_OUT = "If your data really hold such repeats, pass allow_identical=True (--allow-identical)"


def hashes_of(batch: Batch) -> np.ndarray:
    """64 bits for each sample, from its x and y. They are read at the speed of memory."""
    digest: Any = xxhash.xxh3_64_intdigest  # of one tensor's row, with the hash so far as its seed
    hashes: Iterable[int] = repeat(0)
    for values in *batch.inputs, batch.y:
        hashes = map(digest, bytes_of(values).reshape(len(values), -1), hashes)
    return np.fromiter(hashes, np.uint64, len(batch.y)).view(np.int64)


def trained_on(batch: Batch, records: Sequence[provenance.Record]) -> Tensor:
    """For each sample, whether a model was trained to give its y, or one time step of it."""
    found = torch.zeros(len(batch.y), dtype=torch.bool)
    masked = (
        [batch.y.where(batch.mask.to(batch.y.device), torch.nan)]
        if records and batch.mask is not None
        else []
    )
    for record, y in product(records, [batch.y, *masked]):
        for width in {y.shape[1], *record["channels"]}:
            if (steps := y.shape[1] // width) and width * y.shape[2:].numel() >= _FEWEST_VALUES:
                hashes = sample_hashes(y[:, : steps * width].reshape(-1, width, *y.shape[2:]))
                found |= torch.isin(hashes, record["hashes"]).view(len(y), steps).any(1)
    return found


def refuse_trained_on(batch: Batch, records: Sequence[provenance.Record]) -> None:
    if records:
        refuse_samples(
            trained_on(batch, records),
            batch.indices,
            "is one that the model was trained on or validated on, or holds a time step that it was "
            f"trained on, so the bands would be too narrow: calibrate on other samples. {_WAY_OUT}",
        )


def can_be_told_apart(batch: Batch) -> bool:
    return sum(values.numel() for values in (*batch.inputs, batch.y)) >= _FEWEST_VALUES * len(batch.y)


def refuse_repeats(
    hashed: Sequence[tuple[np.ndarray, np.ndarray]], tuning: np.ndarray | None, group: Group
) -> None:
    """Among batches of ids and hashes, and between those and the tuning samples' hashes."""
    if not (batches := [batch for own in group.gather(hashed) for batch in own]):
        return
    ids, hashes = map(np.concatenate, zip(*batches, strict=True))
    first = first_rows([ids], ALONE)[0]
    ids, hashes = ids[first] % STREAM_IDS, hashes[first]
    if tuning is not None and len(shared := np.isin(hashes, tuning).nonzero()[0]):
        problem = "is also among the tuning samples, which q must not see, or the bands would be too narrow"
        raise FieldError(int(ids[shared[0]]), f"{problem}. {_WAY_OUT}")
    if len(set(hashes.tolist())) < len(hashes):
        earlier: dict[int, int] = {}
        for index, hash_ in zip(ids.tolist(), hashes.tolist(), strict=True):
            if hash_ in earlier:
                problem = (
                    f"is identical to sample {earlier[hash_]}, and a band's promise needs independent ones"
                )
                raise FieldError(index, f"{problem}: look for copies, or for rows never written. {_WAY_OUT}")
            earlier[hash_] = index
