"""A training step's forward and backward passes as a CUDA graph, which the host issues in one call."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

Step = Callable[[Tensor], Tensor]
"""Given the indices of a batch, it leaves new gradients in the parameters and returns the samples' losses."""


class _Captured(NamedTuple):
    """A graph, and the tensors that each replay reads and writes."""

    graph: torch.cuda.CUDAGraph
    indices: Tensor
    losses: Tensor
    gradients: list[Tensor | None]


class GraphedStep:
    """A `Step` that runs as it is on its first batch of each size, and as a graph on the others."""

    def __init__(self, step: Step, parameters: Iterable[Tensor], device: torch.device) -> None:
        self._step, self._parameters, self._device = step, list(parameters), device
        self._stream = torch.cuda.Stream(device)  # the default one cannot be captured
        self._by_size: dict[int, _Captured | None] = {}

    def __call__(self, indices: Tensor) -> Tensor:
        with torch.cuda.device(self._device):
            if len(indices) not in self._by_size:
                self._by_size[len(indices)] = None
                return self._warm_up(indices)
            captured = self._by_size[len(indices)] = self._by_size[len(indices)] or self._capture(
                indices.clone()
            )
            captured.indices.copy_(indices)
            captured.graph.replay()
        for parameter, gradient in zip(self._parameters, captured.gradients, strict=True):
            parameter.grad = gradient
        return captured.losses.clone()

    def _warm_up(self, indices: Tensor) -> Tensor:
        """Libraries set themselves up for a stream on first use, which a capture must not see."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            losses = self._step(indices)
        torch.cuda.synchronize()
        return losses

    def _capture(self, indices: Tensor) -> _Captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=self._stream):
            losses = self._step(indices)
        return _Captured(graph, indices, losses, [parameter.grad for parameter in self._parameters])
