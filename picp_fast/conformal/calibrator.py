"""The conformal quantile of scores that the user has computed: all at once, or as a stream."""

import math
from collections.abc import Sequence
from functools import reduce
from types import TracebackType
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from picp_fast._utils.checks import refuse_samples
from picp_fast._utils.files import PathLike
from picp_fast._utils.group import Group
from picp_fast._utils.masks import checked_mask
from picp_fast.conformal.engine.masks import filled, refuse_empty_masks
from picp_fast.conformal.engine.ranks import exact_alphas, has_levels
from picp_fast.conformal.engine.samples import STREAM_IDS
from picp_fast.conformal.engine.scores import Scores
from picp_fast.conformal.engine.store import MEMORY_LIMIT, Store
from picp_fast.conformal.engine.table import one_grid
from picp_fast.conformal.guarantees import Guarantee, Pooling, as_guarantee
from picp_fast.ops.dispatch import capturing

PerSample = Tensor | Sequence[float] | None


def conformal_quantile(
    scores: Tensor | Sequence[Tensor],
    alpha: float | Sequence[float],
    guarantee: str | Guarantee = "marginal",
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """The threshold q that a new sample's scores stay at or under, in the sense of `guarantee`.

    A score is any measure of the error at a point, such as `(y - prediction).abs()`.

    Args:
        scores: (samples, *points), or a list of samples, whose grids may differ. Each sample weighs the same.
        alpha: the share that may lie above q: 0.1 for 90%. A sequence adds a leading axis to the result.
        guarantee: as for `ConformalPredictor`.
        mask: a bool tensor, true at the points that count.

    Returns:
        A scalar, or for "pointwise" a tensor of one sample's shape. Too few samples give infinity and a
        warning.
    """
    alphas, pooling = exact_alphas(alpha), Pooling(as_guarantee(guarantee))
    scores, mask = _checked(scores, mask, pooling)
    if mask is not None:
        _refuse_gaps(scores, mask, range(len(scores)))
    columns = pooling.pool(scores, mask)
    q = pooling.of_columns(columns, mask is not None, alphas).to(scores.dtype)
    if (
        scores.requires_grad and not q.requires_grad and not pooling.is_custom
    ):  # the same values, with a history
        pooled = columns["scores"]
        q = pooled.where(pooled <= q[:, None, ..., None], -math.inf).amax((1, -1)).where(q.isfinite(), q)
    # Selection passes a NaN on, so clean scores are read only once. A CUDA graph gets the NaN.
    if not capturing(q) and math.isnan(q.detach() if q.numel() == 1 else q.detach().max()):
        _refuse_gaps(scores, None, range(len(scores)))
    return q[:, 0] if has_levels(alpha) else q[0, 0]


class Calibrator:
    """`conformal_quantile` for scores that come in batches, outgrow memory, or lie on many processes.

    The result is that of sorting all the scores, in whatever order they come.

        with pf.Calibrator(alpha=0.1) as calibrator:
            for scores in batches:
                calibrator.update(scores)
            q = calibrator.quantile()

    Args:
        alpha: the share that may lie above q, as for `conformal_quantile`.
        guarantee: as for `ConformalPredictor`.
        memory_limit: in bytes. Scores that do not fit go to a file without a name.
        spill_folder: where that file is. The default is $TMPDIR, or else the system's folder for large
            temporary files.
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
        self._pooling = Pooling(self.guarantee)
        self._alphas = exact_alphas(alpha)
        self._has_levels = has_levels(alpha)
        self._scores = Scores(Store(memory_limit, spill_folder), Group(distributed))
        self._kinds = set[tuple[torch.dtype, bool, bool]]()  # of batches: with indices? with weights?
        self._failure: Exception | None = None

    def update(
        self,
        scores: Tensor | Sequence[Tensor],
        *,
        mask: Tensor | None = None,
        weights: PerSample = None,
        indices: PerSample = None,
    ) -> Self:
        """Add a batch, (samples, *points), of which only the points in `mask` count. An error adds nothing.

        `weights` and `indices` have one number for each sample. Weights are the ratios of a
        `WeightedPredictor`. Samples with the same index count once. Grids may differ between batches, except
        under the pointwise guarantee.
        """
        try:
            is_empty = getattr(scores, "shape", ())[:1] == (0,) or (
                isinstance(scores, list | tuple) and not scores
            )
            if self._failure is None and not is_empty:
                self._add(*_checked(scores, mask, self._pooling), weights, indices)
        except Exception as error:
            if self._scores.group.size == 1:
                raise
            self._failure = error  # the others could be inside an exchange of the caller's
        return self

    def quantile(self, *, weight: float | None = None) -> Tensor:
        """q of the scores so far, shaped as by `conformal_quantile`. `weight` is that of the new sample."""
        with self._scores.group as group:
            if self._failure is not None:
                raise self._failure
            name = getattr(self.guarantee, "name", type(self.guarantee).__name__)
            group.require_same({"alpha": self._alphas, "guarantee": name, "weight": weight})
            pools = self._scores.pools(self._pooling.names)
            dtypes, indexed, weighted = zip(*set().union(*group.gather(self._kinds)), strict=True)
            if len(set(indexed)) > 1:
                raise ValueError("some samples have an index and others have none: expected all or none")
            if any(weighted) != (weight is not None) or not 0 <= (weight or 0) < math.inf:
                raise ValueError(
                    "weights= in update and weight= in quantile go together: the second is the new sample's, "
                    f"finite and not negative. Got weight={weight!r}"
                )
            q = self._pooling.quantile(pools, self._alphas, 1.0 if weight is None else float(weight))[:, 0]
        return (q if self._has_levels else q[0]).to(reduce(torch.promote_types, dtypes))

    def close(self) -> None:
        """Forget the scores, and free their memory and their file."""
        self._scores.store.close()
        self._scores, self._kinds = Scores(self._scores.store, self._scores.group), set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        """Closes it. An error in the block reaches all processes."""
        self.close()
        self._scores.group.__exit__(kind, error, traceback)

    def _add(self, values: Tensor, mask: Tensor | None, weights: PerSample, indices: PerSample) -> None:
        scores, count = self._scores, len(values)
        scores.group.work_on(values.device)
        names = np.arange(count) + len(scores.store)
        names = (
            names if indices is None else _per_sample("indices", indices, count, torch.int64).numpy().copy()
        )
        wide = values.detach().to(torch.promote_types(values.dtype, torch.float32))
        _refuse_gaps(wide, mask, names)
        if weights is not None:
            self._pooling.refuse_custom("weights")
            weights = _per_sample("weights", weights, count, torch.float64).clone()
            problem = "has a weight that is negative, infinite or NaN"
            refuse_samples(~(weights.isfinite() & (weights >= 0)), names, problem)
        columns = self._pooling.pool(wide, mask)
        if len(scores.store) and not self._pooling.is_custom:
            one_grid(
                {scores.store.segments[0].layout["scores"][1][:-1], tuple(columns["scores"].shape[1:-1])}
            )
        scores.store.append(columns)
        scores.note(names + (indices is None) * scores.group.rank * STREAM_IDS, mask is not None, weights)
        scores.device = values.device
        self._kinds.add((values.dtype, indices is not None, weights is not None))


def _per_sample(name: str, values: Tensor | Sequence[float], samples: int, dtype: torch.dtype) -> Tensor:
    result = torch.as_tensor(values, device="cpu", dtype=dtype).detach()
    if result.shape != (samples,):
        raise ValueError(
            f"{name} must have the shape ({samples},), one number a sample, got {tuple(result.shape)}"
        )
    return result


def _refuse_gaps(scores: Tensor, mask: Tensor | None, indices: Sequence[int] | np.ndarray) -> None:
    if mask is not None:
        refuse_empty_masks(mask, indices)
    if math.isnan(scores.detach().sum()):
        refuse_samples(scores.isnan(), indices, "has a NaN score")


def _checked(
    scores: Tensor | Sequence[Tensor], mask: Tensor | None, pooling: Pooling
) -> tuple[Tensor, Tensor | None]:
    """A user's scores and mask as (samples, 1, *points), with zeros outside the mask."""
    if isinstance(scores, list | tuple) and len({np.shape(sample) for sample in scores}) > 1:
        if mask is not None or pooling.is_pointwise:
            raise ValueError("a mask and the pointwise guarantee need all samples on one grid")
        samples = [_as_tensor(sample).flatten() for sample in scores]
        scores = pad_sequence(samples, batch_first=True)
        mask = pad_sequence(
            [torch.ones_like(sample, dtype=torch.bool) for sample in samples], batch_first=True
        )
    scores = _as_tensor(scores)
    if scores.ndim == 0 or scores.numel() == 0:
        raise ValueError(f"scores must be (samples, *points) and not empty, got shape {tuple(scores.shape)}")
    if mask is None:
        return scores.unsqueeze(1), None
    mask = checked_mask(mask, scores.shape).to(scores.device)
    return filled(scores, mask, 0)[:, None], mask[:, None]


def _as_tensor(scores: object) -> Tensor:
    if isinstance(scores, list | tuple) and scores and isinstance(scores[0], Tensor):
        scores = torch.stack(scores)
    if not isinstance(scores, Tensor):
        scores = torch.from_numpy(np.array(scores))
    if scores.is_complex():
        raise TypeError(f"scores must be real numbers, got {scores.dtype}")
    return scores if scores.is_floating_point() else scores.double()  # q may be ∞
