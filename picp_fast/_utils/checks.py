"""Checks of users' input that the whole package shares. Their errors name the argument or the sample."""

import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]


class FieldError(ValueError):
    """One sample of your data is at fault. `index` is its position there, and `problem` says why."""

    def __init__(self, index: int, problem: str, where: str = "") -> None:
        super().__init__(index, problem, where)
        self.index, self.problem = index, problem

    def __str__(self) -> str:
        return f"{self.args[2]}sample {self.index} {self.problem}"


def refuse_samples(faulty: Tensor, indices: Sequence[int] | np.ndarray, problem: str) -> None:
    """Raise if any of `faulty`, which is (samples, ...), is true. `indices` number the samples."""
    rows = faulty.reshape(len(faulty), -1).any(1).nonzero()
    if len(rows):
        raise FieldError(int(indices[int(rows[0])]), problem)


def refuse_non_finite(values: Tensor, indices: Sequence[int], name: str) -> Tensor:
    """A graph that is being recorded cannot raise, so it passes the values on."""
    if not is_recorded(values) and not math.isfinite(values.sum().item()):  # a quick look first
        refuse_samples(~values.isfinite(), indices, f"has a NaN or an infinity in its {name}")
    return values


def is_recorded(values: Tensor) -> bool:
    """Whether work on them goes into an exported program or a CUDA graph, so that Python cannot read them."""
    if torch.compiler.is_exporting() or is_tracing():
        return True
    return values.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


def refuse_no_samples(count: int) -> None:
    if not count:
        raise ValueError(
            "the data hold no samples: expected at least one (an iterator can be read only once)"
        )


def checked_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)
