"""A matrix with few entries in each row, applied along one axis: differences, and multigrid's transfers."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from picp_fast._utils.threads import in_new_thread
from picp_fast.ops import constants, dispatch, memory
from picp_fast.ops.banded import reference


class Banded(NamedTuple):
    """Row i is Σ_t weights[t, i] · x[columns[t, i]]. The transpose is kept for the backward pass."""

    columns: Tensor
    weights: Tensor
    transposed_columns: Tensor
    transposed_weights: Tensor


def from_entries(
    values: NDArray[Any],
    rows: NDArray[Any],
    columns: NDArray[Any],
    shape: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> Banded:
    """The matrix with these entries, given as arrays of one shape. Repeated entries add up."""
    from scipy import sparse

    matrix = sparse.coo_array((values.ravel(), (rows.ravel(), columns.ravel())), shape=shape)
    return in_new_thread(
        lambda: Banded(*_tables(matrix.tocsr(), dtype, device), *_tables(matrix.T.tocsr(), dtype, device))
    )


def _tables(matrix: Any, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    matrix.eliminate_zeros()
    counts = np.diff(matrix.indptr)
    tap = np.arange(max(counts.max(), 1))[:, None]
    # A short row repeats its last column with no weight, so that a NaN elsewhere cannot reach it.
    entry = np.where(counts > 0, matrix.indptr[:-1] + np.minimum(tap, counts - 1), -1)
    columns, weights = np.append(matrix.indices, 0)[entry], np.append(matrix.data, 0)[entry] * (tap < counts)
    places = torch.tensor(columns, dtype=torch.int32, device=device)
    return places, torch.tensor(weights, dtype=dtype, device=device)


def multiply(matrix: Banded, x: Tensor, dim: int, scale: float = 1.0) -> Tensor:
    """The product times `scale`. `dim` is not negative, and the tables have the type and device of `x`."""
    backend = dispatch.choose(x)
    constants.used_on(x, matrix)
    if backend == "reference":
        return scale * reference.multiply(x, dim, *matrix[:2])
    return (_run if dispatch.direct(x) else _MULTIPLY)(x, dim, scale, *matrix, backend)


def _shape(x: Tensor, dim: int, columns: Tensor) -> tuple[int, ...]:
    return (*x.shape[:dim], columns.shape[1], *x.shape[dim + 1 :])


def _run(x: Tensor, dim: int, scale: float, columns: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    out = memory.empty(_shape(x, dim, columns), x)
    outer, inner = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
    dispatch.implementation("banded", rest[-1], x).multiply(
        x.contiguous().view(outer, x.shape[dim], inner),
        columns,
        weights,
        scale,
        out.view(outer, out.shape[dim], inner),
    )
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.dim, ctx.scale, *tables, ctx.backend = inputs
    ctx.save_for_backward(*tables[2:], *tables[:2])


def _backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    return _MULTIPLY(cotangent, ctx.dim, ctx.scale, *ctx.saved_tensors, ctx.backend), *[None] * 7


_MULTIPLY = dispatch.define(
    f"banded(Tensor x, int dim, float scale, Tensor {', Tensor '.join(Banded._fields)}, str backend)"
    " -> Tensor",
    _run,
    lambda x, dim, scale, columns, *_: x.new_empty(_shape(x, dim, columns)),
)
torch.library.register_autograd(_MULTIPLY, _backward, setup_context=_save, lib=dispatch.LIBRARY)
