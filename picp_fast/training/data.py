"""The samples of a training run: held on the device, or read batch by batch from a data set."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from picp_fast._utils.checks import FieldError, refuse_non_finite
from picp_fast._utils.group import Group
from picp_fast._utils.hashes import fingerprint, sample_hashes
from picp_fast._utils.progress import progress_bar
from picp_fast.training.losses import norms
from picp_fast.training.statistics import Fitting
from picp_fast.training.surrogate import Surrogate

HELD_BYTES = 2**28  # a smaller data set is read once
PART_BYTES = 2**24  # what is checked and measured at a time


class Held:
    def __init__(self, surrogate: Surrogate, x: Tensor, y: Tensor) -> None:
        self.surrogate, self.index_device = surrogate, torch.device("cpu")
        self.x, self.y = _checked(surrogate, x, y)
        self.outputs, self.channels = sample_hashes(y), y.shape[1]

    def __len__(self) -> int:
        return len(self.y)

    def fingerprints(self) -> dict[str, str]:
        return {"data x": fingerprint(self.x), "data y": fingerprint(self.y)}

    @torch.no_grad()
    def prepare(self, device: torch.device) -> None:
        x, self.y = (samples.to(device).contiguous() for samples in (self.x, self.y))
        self.x, self.index_device = self.surrogate.fit_transforms(x, self.y).inputs.encode(x), device

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """x as the model takes it, and y."""
        return self.x.index_select(0, indices), self.y.index_select(0, indices)


class Streamed:
    """One pass, which the processes share, checks the samples, hashes them and fits the transforms."""

    index_device = torch.device("cpu")

    @torch.no_grad()
    def __init__(
        self, surrogate: Surrogate, data: Any, sample_bytes: int, group: Group, progress: bool
    ) -> None:
        self.surrogate, self.data = surrogate, data
        step = max(1, PART_BYTES // sample_bytes)
        parts = [range(start, min(start + step, len(data))) for start in range(0, len(data), step)]
        first, hashes = self._read(parts[0]), dict[int, Tensor]()
        sides = list(zip((surrogate.inputs, surrogate.outputs), first, "xy", strict=True))
        # A further pass only where one Normalize follows another.
        while any(fittings := [Fitting(*side) for side in sides]) or not hashes:
            own = parts[group.rank :: group.size]
            with progress_bar("checking", len(own), visible=progress) as update:
                for part in own:
                    samples = self._read(part)
                    hashes[part.start] = torch.stack([*map(sample_hashes, samples)])
                    for fitting, values in zip(fittings, samples, strict=True):
                        fitting.add(values, part.start)
                    update(advance=1)
                    group.poll()
            hashes = {start: value for theirs in group.gather(hashes) for start, value in theirs.items()}
            for fitting in fittings:
                fitting.finish(group)
        self.hashes = torch.cat([hashes[part.start] for part in parts], 1)
        self.outputs, self.channels = self.hashes[1], first[1].shape[1]

    def __len__(self) -> int:
        return len(self.data)

    def fingerprints(self) -> dict[str, str]:
        return {"data x": fingerprint(self.hashes[0]), "data y": fingerprint(self.hashes[1])}

    def prepare(self, device: torch.device) -> None:
        self.device = device

    @torch.no_grad()
    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        x, y = (
            self.surrogate.convert(f.to(self.device), "a sample")
            for f in _stacked(self.data, indices.tolist())
        )
        return self.surrogate.inputs.encode(x), y

    def _read(self, part: range) -> tuple[Tensor, Tensor]:
        return _checked(self.surrogate, *_stacked(self.data, part), part.start)


TrainingData = Held | Streamed


def training_data(
    surrogate: Surrogate, x: Any, y: Tensor | None, group: Group, progress: bool
) -> TrainingData:
    if y is not None:
        return Held(surrogate, x, y)
    if isinstance(x, Tensor | Mapping | IterableDataset) or not hasattr(x, "__getitem__") or not len(x):
        raise TypeError("expected the tensors x and y, or a data set with a length whose items are (x, y)")
    sample_bytes = sum(surrogate.convert(samples, "a sample").nbytes for samples in _stacked(x, [0]))
    if len(x) * sample_bytes <= HELD_BYTES:
        return Held(surrogate, *_stacked(x, range(len(x))))
    return Streamed(surrogate, x, sample_bytes, group, progress)


def _stacked(data: Any, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
    items = data.__getitems__(list(indices)) if hasattr(data, "__getitems__") else [data[i] for i in indices]
    pairs = []
    for index, item in zip(indices, items, strict=True):
        match item:
            case [Tensor() as x, Tensor() as y] | {"x": Tensor() as x, "y": Tensor() as y}:
                pairs.append((x, y))
            case _:
                raise TypeError(f"expected item {index} of the data set to be the tensors (x, y)")
    xs, ys = zip(*pairs, strict=True)
    return torch.stack(xs), torch.stack(ys)


def _checked(surrogate: Surrogate, x: Tensor, y: Tensor, first: int = 0) -> tuple[Tensor, Tensor]:
    x, y = surrogate.convert(x, "x").detach(), surrogate.convert(y, "y").detach()
    if len(x) != len(y) or not (x.numel() and y.numel()):
        raise ValueError(
            f"expected x and y to hold the same, nonzero number of samples, got {tuple(x.shape)} "
            f"and {tuple(y.shape)}"
        )
    for name, samples in ("x", x), ("y", y):
        refuse_non_finite(samples, range(first, first + len(y)), name)
    sizes = norms(y)
    undefined = ((sizes == 0) | sizes.isinf()).nonzero()
    if len(undefined):
        index = int(undefined[0])
        raise FieldError(
            first + index,
            f"of y has norm {sizes[index]:g} in {y.dtype}, so its relative error is undefined: "
            "leave it out, or change the units",
        )
    return x, y
