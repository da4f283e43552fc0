"""The fields that this process works on, and which of them are set apart for tuning."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from picp_fast._utils.group import Group
from picp_fast.conformal.ranks import Rational
from picp_fast.conformal.reading.batch import Batch, as_batch
from picp_fast.conformal.reading.readers import BatchReader, Reader
from picp_fast.conformal.streaming.table import Table

_MOST_TUNING_FIELDS = 1024  # more would cost time and memory, and change no choice


@dataclass(frozen=True)
class Indexed:
    """Fields that can be read in any order."""

    read: Reader
    indices: Sequence[int]  # of the fields that this process shares with the others in its team
    batch_size: int | None
    ids: Sequence[int]  # of the fields of all processes
    origin: int = 0
    seat: int = 0
    team: int = 1
    hand: int = 1  # how many fields are dealt at a time: whole batches, so that any team makes the same ones

    def __len__(self) -> int:
        return len(self._dealt())

    def __iter__(self) -> Iterator[Batch]:
        return (batch._replace(origin=self.origin) for batch in self.read(self._dealt(), self.batch_size))

    def in_order(self) -> "Indexed":
        return self if isinstance(self.indices, range) else replace(self, indices=sorted(self.indices))

    def split(self, alpha: Rational) -> tuple["Indexed | None", "Indexed"]:
        """Tuning and calibration fields. The rank's margin grows as 1/n, so a small set stays whole.

        Files are often sorted, so the first quarter would not do.
        """
        lots = {id_: _lot(id_) for id_ in self.ids}
        tuning = sorted((id_ for id_, lot in lots.items() if lot[0] < 64), key=lots.__getitem__)
        del tuning[_MOST_TUNING_FIELDS:]
        if len(lots) - len(tuning) < max(50, math.ceil(5 / alpha)) or not tuning:
            return None, self
        return self._only(tuning), self._only(lots.keys() - tuning)

    def _only(self, ids: Iterable[int]) -> "Indexed":
        ids = set(ids)
        return replace(self, indices=[i for i in self.indices if i + self.origin in ids], ids=sorted(ids))

    def _dealt(self) -> Sequence[int]:
        if self.team == 1:
            return self.indices
        return [
            index for place, index in enumerate(self.indices) if place // self.hand % self.team == self.seat
        ]


@dataclass(frozen=True)
class Stream:
    """Fields that can be read once."""

    batches: Iterator[Batch]
    batch_size: int | None
    is_named: bool = False  # whether the indices are the same on all processes, and may repeat

    def __iter__(self) -> Iterator[Batch]:
        return (part for batch in self.batches for part in batch.cut(self.batch_size))

    def in_order(self) -> "Stream":
        return self

    def stored(self, table: Table, group: Group) -> Indexed:
        """Reads it to its end, into the table."""
        places, indices = [], list[int]()
        for batch in self:
            places.append(table.append(batch.tensors))
            indices += batch.indices
            device = batch.x.device
            group.poll()

        def load(number: int) -> Batch:
            tensors = {name: table.read(places[number], name).to(device) for name in places[number].layout}
            return as_batch({name: values.contiguous() for name, values in tensors.items()})

        reader, everyone = BatchReader(load, [p.rows for p in places], indices), group.gather(indices)
        if self.is_named:
            own = set(indices).difference(*everyone[: group.rank])
            return Indexed(reader, sorted(own), self.batch_size, sorted(set().union(*everyone)))
        counts = [*map(len, everyone)]
        return Indexed(reader, indices, self.batch_size, range(sum(counts)), sum(counts[: group.rank]))


Fields = Indexed | Stream


def _lot(id_: int) -> bytes:
    return hashlib.blake2b(id_.to_bytes(8, "little", signed=True), key=b"picp_fast tuning").digest()
