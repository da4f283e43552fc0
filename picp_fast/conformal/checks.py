"""Errors that name the field at fault."""

from collections.abc import Sequence

from torch import Tensor


def refuse_fields(faulty: Tensor, indices: Sequence[int], problem: str) -> None:
    """Raise if any of `faulty`, which is (fields, ...), is true. `indices` number the fields."""
    rows = faulty.reshape(len(faulty), -1).any(1).nonzero()
    if len(rows):
        raise ValueError(f"field {indices[int(rows[0])]} {problem}")
