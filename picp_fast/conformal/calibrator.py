"""The streaming form of `conformal_quantile`."""

import math
from collections.abc import Sequence
from functools import reduce
from types import TracebackType
from typing import Self

import torch
from torch import Tensor

from picp_fast._utils.checks import refuse_samples
from picp_fast._utils.files import PathLike
from picp_fast._utils.group import Group
from picp_fast.conformal.calibration import Scores
from picp_fast.conformal.guarantees import BUILT_IN, Guarantee, Pointwise, as_guarantee, checked_scores
from picp_fast.conformal.masks import refuse_empty_masks
from picp_fast.conformal.ranks import exact_alphas, has_levels
from picp_fast.conformal.streaming.counting import Target
from picp_fast.conformal.streaming.ledger import Ledger
from picp_fast.conformal.streaming.table import MEMORY_LIMIT, Columns, Space, Table
from picp_fast.conformal.streaming.tally import Tally, kept_of, require_one_grid

PerField = Tensor | Sequence[float] | None


class Calibrator:
    """The quantile that sorting all the scores would give, in whatever order and batches they come.

    Args:
        alpha, guarantee: as for `conformal_quantile`.
        memory_limit: in bytes. Scores that do not fit go to a file without a name.
        spill_folder: where that file is. The default is $TMPDIR, or else /var/tmp.
        distributed: whether q is that of the scores of all processes in the default group. Each must then
            call `quantile`, which raises on all of them what `update` has met on any.
    """

    def __init__(
        self,
        alpha: float | Sequence[float],
        guarantee: str | Guarantee = "marginal",
        memory_limit: int = MEMORY_LIMIT,
        *,
        spill_folder: PathLike | None = None,
        distributed: bool = False,
    ) -> None:
        self.guarantee = as_guarantee(guarantee)
        self._alphas, self._has_levels = exact_alphas(alpha), has_levels(alpha)
        self._table, self._group = Table(Space(memory_limit, spill_folder)), Group(distributed)
        self._device, self._dtypes = self._group.device, set[torch.dtype]()
        self._failure: Exception | None = None

    def update(
        self,
        scores: Tensor | Sequence[Tensor],
        *,
        mask: Tensor | None = None,
        weights: PerField = None,
        indices: PerField = None,
    ) -> Self:
        """Add a batch, (fields, *points), of which only the points in `mask` count. An error adds nothing.

        `weights` and `indices` have one number for each field. Fields with the same index count once.
        """
        try:
            if self._failure is None:
                self._add(scores, mask, weights, indices)
        except Exception as error:
            if self._group.size == 1:
                raise
            self._failure = error  # the others could be inside an exchange of the caller's
        return self

    def quantile(self, *, weight: float | None = None) -> Tensor:
        """q of the scores so far, shaped as by `conformal_quantile`. `weight` is that of the new field."""
        with self._group as group:
            if self._failure is not None:
                raise self._failure
            group.require_same({"alpha": self._alphas, "guarantee": _name(self.guarantee), "weight": weight})
            tally = Tally(Ledger(self._table, group, self._device), self.guarantee, None)
            if tally.ledger.has("weights") != (weight is not None) or not 0 <= (weight or 0) < math.inf:
                raise ValueError(
                    "weights= in update and weight= in quantile go together: the second is the new field's, "
                    f"finite and not negative. Got weight={weight!r}"
                )
            q = tally.quantile(Target(self._alphas, 1.0 if weight is None else float(weight)))[:, 0]
            dtype = reduce(torch.promote_types, set().union(*group.gather(self._dtypes)))
        return (q if self._has_levels else q[0]).to(dtype)

    def close(self) -> None:
        """Forget the scores, and free their memory and their file."""
        self._table.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        """Closes it. An error in the block reaches all processes."""
        self.close()
        self._group.__exit__(kind, error, traceback)

    def _add(
        self, scores: Tensor | Sequence[Tensor], mask: Tensor | None, weights: PerField, indices: PerField
    ) -> None:
        if getattr(scores, "shape", ())[:1] == (0,) or (isinstance(scores, list | tuple) and not scores):
            return
        seen, (values, mask) = len(self._table), checked_scores(scores, self.guarantee, mask)
        ids = None if indices is None else _per_field("indices", indices, len(values), torch.int64)
        names = range(seen, seen + len(values)) if ids is None else ids.tolist()
        if mask is not None:
            refuse_empty_masks(mask, names)
        wide = values.detach().to(torch.promote_types(values.dtype, torch.float32))
        if math.isnan(wide.sum()):
            refuse_samples(wide.isnan(), names, "has a NaN score")
        columns: Columns = kept_of(Scores(wide, mask), self.guarantee, None)
        if isinstance(self.guarantee, Pointwise) and seen:
            require_one_grid({self._table.segments[0].layout["scores"][1], tuple(values.shape[1:])})
        if weights is not None:
            if type(self.guarantee) not in BUILT_IN:
                raise ValueError(f"weights need a built-in guarantee, got {type(self.guarantee).__name__}")
            weights = columns["weights"] = _per_field("weights", weights, len(values), torch.float64)
            problem = "has a weight that is negative, infinite or NaN"
            refuse_samples(~(weights.isfinite() & (weights >= 0)), names, problem)
        self._table.append(columns if ids is None else columns | {"ids": ids})
        self._device = values.device
        self._dtypes.add(values.dtype)


def _per_field(name: str, values: Tensor | Sequence[float], fields: int, dtype: torch.dtype) -> Tensor:
    result = torch.as_tensor(values, dtype=dtype, device="cpu")
    if result.shape != (fields,):
        raise ValueError(
            f"{name} must have the shape ({fields},), one number a field, got {tuple(result.shape)}"
        )
    return result


def _name(guarantee: Guarantee) -> str:
    return repr(guarantee) if type(guarantee) in BUILT_IN else type(guarantee).__name__
