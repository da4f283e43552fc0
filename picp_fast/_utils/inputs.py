"""What users pass as data: tensors, NumPy arrays, and for a model's input also dicts and tuples of them."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(values: Any) -> Any:
    """A NumPy array as a tensor, on the same memory if it can be. Its masked values become NaN.

    Anything else is returned as it is.
    """
    if not isinstance(values, np.ndarray):
        return values
    if np.ma.is_masked(values):
        values = np.ma.filled(values.astype(np.promote_types(values.dtype, np.float32)), np.nan)
    if not values.dtype.isnative or min(values.strides, default=0) < 0:
        values = values.astype(values.dtype.newbyteorder("="), "C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing here writes
        return torch.from_numpy(np.asarray(values))


def mapped(x: Any, function: Callable[[Tensor], Any]) -> Any:
    """An input with `function` of each of its tensors in that tensor's place."""
    if isinstance(x, Tensor | np.ndarray):
        return function(as_tensor(x))
    if isinstance(x, Mapping):
        return {name: mapped(part, function) for name, part in x.items()}
    if isinstance(x, tuple | list):
        parts = [mapped(part, function) for part in x]
        return x._make(parts) if hasattr(x, "_make") else type(x)(parts)
    return x


def as_tensors(x: Any) -> Any:
    return mapped(x, lambda values: values)


def tensors_in(x: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(x, found.append)
    return found
