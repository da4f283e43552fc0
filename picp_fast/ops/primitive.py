"""Small ops whose derivatives are again such ops, so that any order and any transform stays on the kernels.

A fused layer has one fast backward pass. Everything past that is composed from these.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from picp_fast._utils import private
from picp_fast.ops import dispatch, plans
from picp_fast.ops.layer import autograd_function


class Primitive(ABC):
    """An op `(*tensors, *options, backend) -> Tensor`. Any of its tensors may be optional."""

    linear = False  # in its first tensor, whose values the rules then do not need

    def __init__(self, name: str, tensors: Sequence[str], options: Sequence[str]) -> None:
        self._tensors = len(tensors)
        self._planned = plans.PlannedOp(name, tensors, options, "Tensor", self.run, self.fake)
        self._op = self._planned.op
        torch.library.register_autograd(
            self._op, self._backward, setup_context=self._remember, lib=dispatch.LIBRARY
        )
        # Forward mode and torch.func do not look at a registered op's rules, only at a Function's.
        rules: dict[str, Any] = {
            "forward": lambda *arguments: self._op(*arguments),
            "setup_context": self._remember,
            "backward": self._backward,
            "jvp": self._jvp,
            "vmap": self._vmap,
        }
        self._function = autograd_function(name, **rules)
        self._direct = autograd_function(name, forward=self._run_and_remember, backward=self._backward)

    def __call__(self, *arguments: Any) -> Tensor:
        tensors = arguments[: self._tensors]
        result: Tensor
        if dispatch.transforms_active():
            result = self._function.apply(*arguments)
        elif not (run := self._planned.planned(tensors, *arguments[self._tensors :])):
            result = self._op(*arguments)
        else:
            result = self._direct.apply(*arguments, run) if plans.needs_gradient(tensors) else run(*tensors)
        return result

    @abstractmethod
    def run(self, *arguments: Any) -> Tensor:
        """The result, from contiguous tensors."""

    @abstractmethod
    def fake(self, *arguments: Any) -> Tensor:
        """An empty tensor like the result."""

    @abstractmethod
    def tangent(self, index: int, change: Tensor, *arguments: Any) -> Tensor:
        """How the result changes with argument `index`."""

    def gradient(self, index: int, g: Tensor, *arguments: Any) -> Tensor:
        """The transpose of `tangent`, which is `tangent` itself if each value stands alone."""
        return self.tangent(index, g, *arguments)

    def stacked(self, batched: Sequence[bool], *arguments: Any) -> Tensor | None:
        """The results for a stack of each tensor that is `batched`, if one call can give them."""
        return None

    def _run_and_remember(self, ctx: Any, *arguments: Any) -> Any:
        *inputs, run = arguments
        self._remember(ctx, tuple(inputs), output := run(*inputs[: self._tensors]))
        return output

    def _remember(self, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        needed = [None, *inputs[1 : self._tensors]] if self.linear else inputs[: self._tensors]
        ctx.save_for_backward(*needed)
        ctx.save_for_forward(*needed)
        ctx.options = inputs[self._tensors :]
        ctx.set_materialize_grads(False)

    def _backward(self, ctx: Any, g: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments = (*ctx.saved_tensors, *ctx.options)
        return tuple(
            self.gradient(index, g, *arguments) if needed and g is not None else None
            for index, needed in enumerate(ctx.needs_input_grad)
        )

    def _jvp(self, ctx: Any, *changes: Tensor | None) -> Tensor:
        # Torch turns forward mode off in here, and an enclosing jvp would silently lose terms.
        with private.forward_mode_enabled():
            primals = [t if t is None else forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors]
            terms = [
                self.tangent(index, change, *primals, *ctx.options)
                for index, change in enumerate(changes[: self._tensors])
                if change is not None
            ]
            return reduce(torch.add, terms)

    def _vmap(self, info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
        batched, options = [dim is not None for dim in dims[: self._tensors]], arguments[self._tensors :]
        tensors = [t.movedim(dim, 0) if b else t for t, dim, b in zip(arguments, dims, batched, strict=False)]
        if (results := self.stacked(batched, *tensors, *options)) is None:
            members = (
                [t[member] if b else t for t, b in zip(tensors, batched, strict=True)]
                for member in range(info.batch_size)
            )
            results = torch.stack([self(*member, *options) for member in members])
        return results, 0


class Bilinear(Primitive):
    """A layer L(x, weight) + bias, linear in x and in its weight, seen as the form <g, L(x, weight)>.

    Given two of x, weight and g, the op gives the form's derivative by the one that is None: the layer, or
    one of its two gradients. It has the `shape` given. A subclass has only to `run` these three.
    """

    _WEIGHT, _BIAS = 1, 3

    def __init__(self, name: str, options: Sequence[str] = ()) -> None:
        tensors = ["Tensor? x", "Tensor? weight", "Tensor? g", "Tensor? bias"]
        super().__init__(name, tensors, ["SymInt[] shape", *options])

    def fake(self, *arguments: Any) -> Tensor:
        x, weight, g, _, shape, *_ = arguments
        field: Tensor = g if x is None else x
        return field.new_empty(shape, dtype=torch.float32 if weight is None else field.dtype)

    def tangent(self, index: int, change: Tensor, *arguments: Any) -> Tensor:
        *factors, _, shape = arguments[:5]
        if index == self._BIAS:
            return change.to(factors[0].dtype).view(-1, *[1] * (len(shape) - 2)).expand(shape).contiguous()
        factors[index] = change
        return self(*factors, None, *arguments[4:])

    def gradient(self, index: int, g: Tensor, *arguments: Any) -> Tensor:
        if index == self._BIAS:
            return g.sum([0, *range(2, g.ndim)], dtype=torch.float32)
        factors = [None if at == index else g if t is None else t for at, t in enumerate(arguments[:3])]
        return self(*factors, None, list(arguments[index].shape), *arguments[5:])

    def stacked(self, batched: Sequence[bool], *arguments: Any) -> Tensor | None:
        x, weight, g, bias, shape, *options = arguments
        if weight is None or batched[self._WEIGHT] or batched[self._BIAS]:
            return None
        members = len(g if x is None else x)
        x, g = (field if field is None else field.flatten(0, 1) for field in (x, g))
        return self(x, weight, g, bias, [members * shape[0], *shape[1:]], *options).view(members, *shape)
