"""What training minimises, for each sample."""

from collections.abc import Sequence

import torch
from torch import Tensor


def relative_l2(prediction: Tensor, truth: Tensor) -> Tensor:
    """‖prediction - truth‖ / ‖truth‖ for each sample, over all its channels and points."""
    if prediction.shape != truth.shape:
        raise ValueError(
            f"the prediction is shaped {tuple(prediction.shape)} and the truth {tuple(truth.shape)}: "
            "expected the same (batch, channels, *grid)"
        )
    return norms(prediction - truth) / norms(truth)


def pinball(prediction: Tensor, truth: Tensor, quantiles: Sequence[float]) -> Tensor:
    """For each sample, the mean pinball loss over mean |truth|. It is least at the true `quantiles`.

    `prediction` holds all the channels of the first quantile, then those of the second, and so on.
    """
    expected = len(truth), len(quantiles) * truth.shape[1], *truth.shape[2:]
    if prediction.shape != expected:
        raise ValueError(
            f"the prediction is shaped {tuple(prediction.shape)}: expected {expected}, with "
            f"{len(quantiles)} quantiles for each channel of the truth"
        )
    errors = (truth - part for part in prediction.chunk(len(quantiles), 1))
    losses = [torch.maximum(level * e, (level - 1) * e) for level, e in zip(quantiles, errors, strict=True)]
    return torch.cat(losses, 1).flatten(1).mean(1) / truth.abs().flatten(1).mean(1)


def norms(samples: Tensor) -> Tensor:
    return torch.linalg.vector_norm(samples.flatten(1), dim=1)
