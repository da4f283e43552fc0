"""The built-in losses. Each gives one number for each sample."""

from collections.abc import Sequence

import torch
from torch import Tensor


def relative_l2(prediction: Tensor, truth: Tensor, weights: Tensor | None = None) -> Tensor:
    """‖prediction - truth‖ / ‖truth‖ for each sample, over all its channels and points.

    Both are (samples, channels, *grid). `weights`, such as each point's area, multiply the squares.
    """
    check_shapes(prediction, truth)
    return norms(prediction - truth, weights) / norms(truth, weights)


def pinball(
    prediction: Tensor, truth: Tensor, quantiles: Sequence[float], weights: Tensor | None = None
) -> Tensor:
    """For each sample, the mean pinball loss over mean |truth|. It is least at the true `quantiles`.

    `prediction` holds all the channels of the first quantile, then those of the second, and so on.
    `weights`, such as each point's area, go into both means.
    """
    check_shapes(prediction, truth, len(quantiles))
    errors = [truth - part for part in prediction.chunk(len(quantiles), 1)]
    if weights is not None:
        errors, truth = [error * weights for error in errors], truth * weights
    losses = [torch.maximum(level * e, (level - 1) * e) for level, e in zip(quantiles, errors, strict=True)]
    return torch.cat(losses, 1).flatten(1).mean(1) / truth.abs().flatten(1).mean(1)


def check_shapes(prediction: Tensor, truth: Tensor, quantiles: int = 1) -> None:
    """Broadcasting would hide a mismatch."""
    expected = truth.shape if quantiles == 1 else (len(truth), quantiles * truth.shape[1], *truth.shape[2:])
    if prediction.shape != expected:
        wanted = "the same" if quantiles == 1 else f"{quantiles} quantiles for each channel, as"
        raise ValueError(
            f"the prediction is shaped {tuple(prediction.shape)} and the truth {tuple(truth.shape)}: "
            f"expected {wanted} (samples, channels, *grid)"
        )


def norms(samples: Tensor, weights: Tensor | None = None) -> Tensor:
    samples = samples if weights is None else samples * weights.sqrt()
    return torch.linalg.vector_norm(samples.flatten(1), dim=1)


def zeroed(values: Tensor, mask: Tensor | None) -> Tensor:
    """Zero outside the mask, so that those points add nothing to a sum and get no gradient."""
    return values if mask is None else values.where(mask, 0)
