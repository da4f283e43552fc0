"""The samples of a training run: held on the device, or read batch by batch from a data set."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from picp_fast._utils.checks import FieldError
from picp_fast._utils.group import Group
from picp_fast._utils.hashes import fingerprint, sample_hashes
from picp_fast._utils.inputs import mapped, tensors_in
from picp_fast._utils.interrupts import without_gradients
from picp_fast._utils.progress import progress_bar
from picp_fast.training.batch import Batch, as_batch, read_batches, refuse_bad_values
from picp_fast.training.losses import norms, zeroed
from picp_fast.training.statistics import Fitting
from picp_fast.training.surrogate import Surrogate
from picp_fast.training.transforms import Chain, FillMissing

HELD_BYTES = 2**28  # a smaller data set is read once
PART_BYTES = 2**24  # what is checked and measured at a time


@dataclass(frozen=True)
class Reader:
    """What the training and the validation samples of a run have in common."""

    surrogate: Surrogate
    device: torch.device
    mask: Tensor | None
    is_relative: bool  # whether the loss divides by the size of y
    group: Group
    progress: bool
    has_default_transforms: bool
    fits: bool = True  # validation samples must not reach the transforms' statistics

    @without_gradients
    def open(self, data: Any) -> "Samples":
        """Checks the samples, and fits the transforms that have no statistics yet to them."""
        if isinstance(data, Mapping) and data.keys() >= {"x", "y"}:
            return Held(self, self._adapted_to(as_batch(data, self.mask)))
        is_data_set = hasattr(data, "__getitem__") and hasattr(data, "__len__")
        if (
            isinstance(data, Tensor | np.ndarray | Mapping | IterableDataset)
            or not is_data_set
            or not len(data)
        ):
            raise TypeError(
                "expected the tensors x and y, or a data set with a length whose items are (x, y)"
            )
        probes = (read_batches(data, [index], self.mask)[0] for index in {0, len(data) // 2, len(data) - 1})
        sample_bytes = max(self.surrogate.converted(self._adapted_to(probe)).nbytes for probe in probes)
        if len(data) * sample_bytes <= HELD_BYTES:
            data = _items(data)
            if len(batches := read_batches(data, range(len(data)), self.mask)) == 1:
                return Held(self, batches[0])
        return Streamed(self, data, max(1, PART_BYTES // sample_bytes))

    def open_validation(self, data: Any) -> "Samples":
        """`mask` serves these too, unless it has a row for each training sample."""
        match data:
            case [x, Tensor() | np.ndarray() as y]:
                data = {"x": x, "y": y}
        reader = replace(self, fits=False)
        try:
            if self.mask is None or not self._has_rows(data):
                return reader.open(data)
            samples = replace(reader, mask=None).open(data)
            if (
                samples.batches(torch.zeros(1, dtype=torch.int64, device=samples.index_device))[0].mask
                is None
            ):
                raise ValueError(
                    "mask= has a row for each training sample, so the validation samples need their own: "
                    'pass validation={"x": x, "y": y, "mask": mask}'
                )
            return samples
        except Exception as error:
            error.add_note("This concerns the validation samples.")
            raise

    def checked(self, given: Batch) -> Batch:
        batch = self.surrogate.converted(given)
        refuse_bad_values(batch)
        if self.is_relative:
            _refuse_undefined_errors(batch)
        return batch

    def _has_rows(self, data: Any) -> bool:
        """Whether the mask has a sample axis, judging by the axes of these data's y."""
        assert self.mask is not None
        y = as_batch(data).y if isinstance(data, Mapping) else read_batches(data, [0], None)[0].y
        return self.mask.ndim == y.ndim and len(self.mask) > 1

    def _adapted_to(self, batch: Batch) -> Batch:
        if self.has_default_transforms and not isinstance(batch.x, Tensor):
            self.surrogate.inputs = Chain(None)  # only the model knows what each of several inputs means
        return batch


class Held:
    """Samples of one size, all on the device."""

    def __init__(self, reader: Reader, given: Batch) -> None:
        self.index_device = reader.device
        self.all = reader.checked(given).map(lambda part: part.to(reader.device))
        x, y = mapped(self.all[:2], Tensor.contiguous)  # a mask that the samples share stays one
        self.all = self.all._replace(x=x, y=y)
        self.y_hashes, self.channels = _y_hashes(given), given.y.shape[1]
        reader.surrogate.check_transforms(self.all, fit=reader.fits)

    def __len__(self) -> int:
        return len(self.all.y)

    def fingerprints(self) -> tuple[str, str]:
        """Of x with the point weights, and of y with the mask."""
        inputs = tensors_in([self.all.x, self.all.point_weights])
        return ", ".join(map(fingerprint, inputs)), fingerprint(self.all.y)

    def batches(self, indices: Tensor) -> list[Batch]:
        rows = self.all.y.shape[:1]
        return [self.all.map(lambda part: part.index_select(0, indices) if part.shape[:1] == rows else part)]


class Streamed:
    """Samples that are too many to hold, or that differ in size.

    One pass, which the processes share, checks them, hashes them and fits the transforms.
    """

    index_device = torch.device("cpu")

    def __init__(self, reader: Reader, data: Any, part_size: int) -> None:
        self.reader, self.data = reader, data
        self.parts = [range(at, min(at + part_size, len(data))) for at in range(0, len(data), part_size)]
        surrogate, group = reader.surrogate, reader.group
        first = reader.checked(read_batches(data, self.parts[0], reader.mask)[0])
        sides = list(zip((surrogate.inputs, surrogate.outputs), _for_fitting(first), "xy", strict=True))
        # Each sample is written by one process, so their sum has all. The last two rows are `_y_hashes`.
        hashes, has_missing, is_first_pass = torch.zeros(4, len(data), dtype=torch.int64), False, True
        # A further pass only where one Normalize follows another.
        while any(fittings := [Fitting(*side, fits=reader.fits) for side in sides]) or is_first_pass:
            for given in self._own_batches():
                batch = reader.checked(given)
                if is_first_pass:
                    content = _hashes(batch.x, batch.point_weights), _hashes(batch.y)
                    hashes[:, batch.indices] = torch.stack([*content, *_y_hashes(given)])
                    has_missing |= batch.has_missing_inputs
                for fitting, values in zip(fittings, _for_fitting(batch), strict=True):
                    fitting.add(values, batch.indices)
            for fitting in fittings:
                fitting.finish(group)
            is_first_pass = False
        self.hashes, self.y_hashes = group.sum(hashes).chunk(2)
        self.channels = first.y.shape[1]
        if any(group.gather(has_missing)):
            surrogate.fill_missing()

    def __len__(self) -> int:
        return len(self.data)

    def fingerprints(self) -> tuple[str, str]:
        return fingerprint(self.hashes[0]), fingerprint(self.hashes[1])

    def batches(self, indices: Tensor) -> list[Batch]:
        reader = self.reader
        batches = read_batches(self.data, indices.tolist(), reader.mask)
        return [
            reader.surrogate.converted(batch.map(lambda part: part.to(reader.device))) for batch in batches
        ]

    def _own_batches(self) -> Iterator[Batch]:
        group = self.reader.group
        own = self.parts[group.rank :: group.size]
        with progress_bar("checking", len(own), visible=self.reader.progress) as update:
            for part in own:
                yield from read_batches(self.data, part, self.reader.mask)
                update(advance=1)
                group.poll()


Samples = Held | Streamed


def _items(data: Any) -> Sequence[Any]:
    indices = list(range(len(data)))
    return data.__getitems__(indices) if hasattr(data, "__getitems__") else [data[index] for index in indices]


def _for_fitting(batch: Batch) -> tuple[Any, Tensor]:
    """Whether the surrogate will fill missing inputs is only known after the pass."""
    return FillMissing().encode(batch.x) if batch.has_missing_inputs else batch.x, batch.y


def _hashes(*parts: Any) -> Tensor:
    """One for each sample, of all these tensors."""
    each = (sample_hashes(part.reshape(len(part), -1)) for part in tensors_in(parts))
    return reduce(lambda total, hashes: 31 * total + hashes, each)


def _y_hashes(given: Batch) -> Tensor:
    """Of y as it was given, and with NaN outside the mask. `calibrate` may get it in either form."""
    plain = sample_hashes(given.y)
    masked = plain if given.mask is None else sample_hashes(given.y.where(given.mask, math.nan))
    return torch.stack([plain, masked])


def _refuse_undefined_errors(batch: Batch) -> None:
    sizes = norms(zeroed(batch.y, batch.mask), batch.point_weights)
    if len(undefined := ((sizes == 0) | sizes.isinf()).nonzero()):
        row = int(undefined[0])
        raise FieldError(
            batch.indices[row],
            f"of y has norm {sizes[row]:g} in {batch.y.dtype}, so its relative error is undefined: "
            "leave it out, change the units, or pass a loss of your own",
        )
