"""The part of a band that a figure shows, as NumPy arrays that are NaN outside the mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from picp_fast._utils.inputs import as_tensor
from picp_fast._utils.masks import checked_mask

type Array = NDArray[Any]
type Values = Tensor | Array


class BandLike(Protocol):
    """Four tensors or arrays of one shape, such as those of a `pf.Band`."""

    @property
    def prediction(self) -> Values: ...
    @property
    def center(self) -> Values: ...
    @property
    def lower(self) -> Values: ...
    @property
    def upper(self) -> Values: ...


@dataclass(frozen=True)
class Sample:
    """Each array is (channels, *grid). For derived quantities it is (quantities, samples)."""

    prediction: Array
    center: Array
    lower: Array
    upper: Array
    truth: Array | None = None
    residual: Array | None = None

    def __getitem__(self, index: Any) -> "Sample":
        parts: dict[str, Any] = {name: part[index] for name, part in vars(self).items() if part is not None}
        return Sample(**parts)

    @property
    def is_corrected(self) -> bool:
        return not np.array_equal(self.center, self.prediction, equal_nan=True)

    @property
    def missed(self) -> Array:
        """Where the truth lies outside the band."""
        truth = np.nan if self.truth is None else self.truth
        return (truth < self.lower) | (truth > self.upper)


def sample_of(
    band: BandLike, index: int | None, y: Values | None, mask: Values | None, residual: Values | None = None
) -> Sample:
    """The sample at `index`. None is the first of a band of fields, and all of a band of quantities."""
    given = {name: getattr(band, name) for name in ("prediction", "center", "lower", "upper")}
    parts = {name: as_tensor(part) for name, part in (given | {"truth": y}).items() if part is not None}
    shape = tuple(parts["prediction"].shape)
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"expected a band shaped (samples, channels, *grid) or (samples, k), got {shape}")
    if y is not None and (found := tuple(np.shape(y))) != shape:
        raise ValueError(f"y must have the band's shape {shape}, got {found}")
    if residual is not None:
        parts["residual"] = as_tensor(residual).expand(shape)
    first = checked_index("sample", index or 0, shape[0])
    rows = slice(None) if index is None and len(shape) == 2 else slice(first, first + 1)
    counts = True if mask is None else checked_mask(mask, shape)[rows].cpu().numpy()
    arrays = {name: np.where(counts, as_array(part[rows]), np.nan) for name, part in parts.items()}
    return Sample(**{name: array.T if len(shape) == 2 else array[0] for name, array in arrays.items()})


def as_array(values: Any) -> Array:
    tensor = torch.as_tensor(as_tensor(values)).detach().cpu()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).numpy()


def checked_index(name: str, index: object, count: int) -> int:
    """A negative one counts from the end."""
    if not isinstance(index, Integral) or not -count <= int(index) < count:
        raise ValueError(f"{name} must lie between 0 and {count - 1}, got {index!r}")
    return int(index) % count


def chosen_channels(channel: int | Sequence[int] | None, count: int, most: int) -> list[int]:
    """Those that were asked for, or else up to `most`, spread evenly from the first to the last."""
    if channel is None:
        return sorted({min(step * count // (most - 1), count - 1) for step in range(most)})
    if not (asked := np.atleast_1d(channel).tolist()):
        raise ValueError("channel must name at least one channel")
    return [checked_index("channel", index, count) for index in asked]


def finite(*arrays: Array) -> Array:
    """All their finite values, or a single zero, so that they always have a range."""
    values = np.concatenate([array[np.isfinite(array)] for array in arrays])
    return values if values.size else np.zeros(1)
