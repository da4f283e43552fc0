"""Ops in which each value stands alone: GELU with all its derivatives, and dropout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from picp_fast.ops import activations, dispatch, memory
from picp_fast.ops.elementwise import reference
from picp_fast.ops.primitive import Primitive


def gelu(z: Tensor, backend: str) -> Tensor:
    """GELU on a backend that has been chosen for z."""
    return _gelu(z, None, None, 0, backend)


def activate(z: Tensor, activation: int, backend: str) -> Tensor:
    """Any activation, with derivatives of every order. Only those of GELU need a kernel to be fast."""
    return gelu(z, backend) if activation == activations.GELU else activations.apply(z, activation)


def dropout(x: Tensor, p: float, keys: Tensor | None = None) -> Tensor:
    """Zeroes each value with probability p, and divides the others by 1 - p.

    The mask is a hash of each value's position under three int32 `keys`, by default from torch's generator.
    It is the same on every backend and thread count, and the backward pass makes it again.
    """
    if dispatch.exporting():  # other runtimes know dropout, and have generators of their own
        return functional.dropout(x, p)
    if keys is None:
        keys = torch.randint(-(2**31), 2**31, (3,), dtype=torch.int32, device=x.device)
    threshold, scale = min(round(p * 2**32), 2**32 - 1) - 2**31, 1 / (1 - p) if p < 1 else 0.0
    backend = dispatch.choose(x, transformable=True)
    if backend == "reference" or x.numel() == 0:
        return reference.dropout(x, keys, threshold, scale)
    return _dropout(x.float() if backend == "cpu" else x, keys, threshold, scale, backend).to(x.dtype)


class _Elementwise(Primitive):
    kernel: str

    def run(self, *arguments: Any) -> Tensor:
        x, *others, backend = arguments
        out = memory.empty(x.shape, x)
        getattr(dispatch.implementation("elementwise", backend, x), self.kernel)(x, *others, out)
        return out

    def fake(self, *arguments: Any) -> Tensor:
        return torch.empty_like(arguments[0], memory_format=torch.contiguous_format)


class _Gelu(_Elementwise):
    """GELU's derivative of some order at z, times two optional factors, which the chain rule fills."""

    kernel = "gelu"

    def tangent(self, index: int, change: Tensor, *arguments: Any) -> Tensor:
        z, a, b, order, backend = arguments
        if index > 0:
            return self(z, change, b if index == 1 else a, order, backend)
        return self(z, change, a if b is None else a * b, order + 1, backend)

    def stacked(self, batched: Sequence[bool], *arguments: Any) -> Tensor:
        *tensors, order, backend = arguments
        shape = tensors[batched.index(True)].shape
        return self(*[t if t is None else t.expand(shape) for t in tensors], order, backend)


class _Dropout(_Elementwise):
    kernel, linear = "dropout", True

    def tangent(self, index: int, change: Tensor, *arguments: Any) -> Tensor:
        return self(change, *arguments[1:])


_gelu = _Gelu("gelu", ["Tensor z", "Tensor? a", "Tensor? b"], ["int order"])
_dropout = _Dropout("dropout", ["Tensor x", "Tensor keys"], ["int threshold", "float scale"])
