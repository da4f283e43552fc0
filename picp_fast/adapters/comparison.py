"""Runs a module's own code and its replacement on the same random input, and compares them."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves

from picp_fast.adapters.state import NotUnderstood


class Observation(NamedTuple):
    results: list[Tensor]
    gradients: Sequence[Tensor]


class Noise:
    """Random tensors that leave the user's random numbers alone."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)

    def like(self, tensor: Any) -> Any:
        """Anything but a floating-point or complex tensor stays as it is."""
        if not isinstance(tensor, Tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        source = self._generator
        noise = torch.randn(tensor.shape, dtype=tensor.dtype, device=source.device, generator=source)
        return noise.to(tensor.device)

    def as_large_as(self, tensor: Tensor) -> Tensor:
        size = tensor.norm().item() / math.sqrt(tensor.numel()) if tensor.numel() else 0
        return self.like(tensor) * (size if 1e-12 < size < math.inf else 1e-3)


@contextmanager
def unnoticed(device: torch.device) -> Iterator[None]:
    """Leaves no mark on random number generators or on a checkpoint that is being recorded."""
    gradients, python, numpy = torch.is_grad_enabled(), random.getstate(), np.random.get_state()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        same_random_numbers(device),
    ):
        try:
            yield
            if random.getstate() != python or not all(map(np.array_equal, np.random.get_state(), numpy)):
                raise NotUnderstood("draws random numbers outside torch")
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def same_random_numbers(device: torch.device) -> Any:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def observe(function: Callable[[], Any], leaves: Sequence[Tensor], theirs: bool = False) -> Observation:
    """The results and, if gradients are on, those of all `leaves` along a fixed random direction."""
    device = leaves[0].device
    with same_random_numbers(device):
        results = tree_leaves(function())
    differentiable = [result for result in results if result.requires_grad]
    gradients: Sequence[Tensor] = ()
    if differentiable:
        if theirs and _has_custom_backward(differentiable):
            raise NotUnderstood("has a backward pass of its own")
        noise = Noise(device, seed=1)
        directions = [noise.like(result) for result in differentiable]
        gradients = torch.autograd.grad(differentiable, leaves, directions, materialize_grads=True)
    return Observation([result.detach() for result in results], gradients)


def distance(actual: Observation, expected: Observation) -> float:
    """The largest error, relative to each tensor's norm."""
    # A gradient can be all rounding noise, as that of a bias before a norm layer is.
    least_gradient = 0.1 * max(map(_norm, expected.gradients), default=0)
    errors = [0.0]
    for ours, theirs, least in zip(actual, expected, (0, least_gradient), strict=True):
        if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
            return math.inf
        errors += [_norm(a - b) / max(_norm(b), least, 1e-30) for a, b in zip(ours, theirs, strict=True)]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def tolerance(device: torch.device, convolutions: bool) -> float:
    """Both sides round, and on a GPU either may be allowed TF32."""
    backends = [torch.backends.cuda.matmul, *[torch.backends.cudnn.conv] * convolutions]  # type: ignore[attr-defined]
    return 5e-3 if device.type == "cuda" and any(b.fp32_precision == "tf32" for b in backends) else 2e-5


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor if tensor.is_complex() else tensor.float()).item()


def _has_custom_backward(results: Sequence[Tensor]) -> bool:
    waiting: list[Any] = [result.grad_fn for result in results]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            if isinstance(node, BackwardCFunction) and "picp_fast" not in type(node).__name__:
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False
