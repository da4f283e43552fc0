"""What the fused layers share: checks of dtype and device, autocast, registration and autograd."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor

from picp_fast._utils import private
from picp_fast.ops import dispatch, plans
from picp_fast.ops.plans import PlannedOp

Gradients = Sequence[Tensor | None]


class FusedLayer:
    """A differentiable op `(x, *parameters, *options) -> y`, where x is `(batch, channels, *grid)`.

    `parameters` and `options` are pieces of its schema. The kernels see contiguous, non-empty tensors and
    float32 parameters:

    - `forward(x, *parameters, *options, training, backend)` gives y and, in training, `saved` more tensors
      for the backward pass, of which any may be None;
    - `fake` takes the same arguments and gives empty tensors of the same shapes;
    - `backward(g, x, *parameters, *saved, *options, wanted, backend)` gives a gradient for x and each
      parameter, or None where it is not `wanted`;
    - `composed(x, *parameters, *options, backend)` gives y from primitives, for all other derivatives.
    """

    def __init__(
        self,
        name: str,
        *,
        parameters: Sequence[str],
        options: Sequence[str] = (),
        saved: int = 0,
        reference: Callable[..., Tensor],
        composed: Callable[..., Tensor],
        forward: Callable[..., Any],
        fake: Callable[..., Any],
        backward: Callable[..., Gradients],
    ) -> None:
        self._reference, self._composed = reference, composed
        self._tensors, self._saved = 1 + len(parameters), saved
        inputs = ["Tensor x", *parameters]
        extras = [f"Tensor? saved_{index}" for index in range(saved)]
        results = ", ".join(["Tensor", *["Tensor?"] * saved])
        self._forward = PlannedOp(name, inputs, [*options, "bool training"], f"({results})", forward, fake)
        self._backward = PlannedOp(
            f"{name.partition('.')[0]}_backward",
            ["Tensor g", *inputs, *extras],
            [*options, "bool[] wanted"],
            "Tensor[]",
            lambda *arguments: list(compress(backward(*arguments), arguments[-2])),
            self._fake_gradients,
        )
        torch.library.register_autograd(
            self._forward.op, self._differentiate, setup_context=self._remember, lib=dispatch.LIBRARY
        )
        # The same rules, without the dispatcher, which takes longer than a small layer does.
        self._function = autograd_function(name, forward=self._run_and_remember, backward=self._differentiate)

    def __call__(self, x: Tensor, parameters: Sequence[Tensor | None], *options: Hashable) -> Tensor:
        backend, tensors = dispatch.choose(x, transformable=True), (x, *parameters)
        if backend != "reference" and _need_no_conversion(tensors):
            return self._on_kernels(tensors, options, backend)
        dtype = result_dtype(x, parameters)
        precise = torch.promote_types(dtype, torch.float32)
        parameters = [p if p is None else _converted(p, precise) for p in parameters]
        x = _converted(x, dtype if backend == "triton" else precise)
        with without_autocast(x):
            if backend == "reference":
                return self._reference(x.to(precise), *parameters, *options).to(dtype)
            return _converted(self._on_kernels((x, *parameters), options, backend), dtype)

    def _on_kernels(self, tensors: tuple[Any, ...], options: tuple[Hashable, ...], backend: str) -> Tensor:
        training, x = plans.needs_gradient(tensors), tensors[0]
        if run := self._forward.planned(tensors, *options, training, backend):
            if training:
                return cast(Tensor, self._function.apply(*tensors, run, options, backend))
            results = run(*tensors)
        elif x.shape[0] == 0:
            return self._reference(x.float(), *tensors[1:], *options)
        elif dispatch.transforms_active():
            return self._composed(*tensors, *options, backend)
        else:
            results = self._forward.op(*tensors, *options, training, backend)
        return cast(Tensor, results[0] if self._saved else results)

    def _run_and_remember(self, ctx: Any, *arguments: Any) -> Any:
        *tensors, run, ctx.options, ctx.backend = arguments
        y, *saved = run(*tensors) if self._saved else [run(*tensors)]
        ctx.save_for_backward(*tensors, *saved)
        ctx.set_materialize_grads(False)
        ctx.training = True
        return y

    def _remember(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *ctx.options, ctx.training, ctx.backend = inputs[self._tensors :]
        saved = output[1:] if self._saved else ()
        ctx.save_for_backward(*inputs[: self._tensors], *saved)
        ctx.mark_non_differentiable(*[t for t in saved if t is not None])
        ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: Any, g: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        if g is None:
            return (None,) * len(needed)
        wanted, tensors = needed[: self._tensors], ctx.saved_tensors
        # A graph that was traced for inference saved nothing.
        batched = not torch.compiler.is_compiling() and private.is_legacy_batched(g)
        if ctx.training and not (torch.is_grad_enabled() or dispatch.transforms_active() or batched):
            gradients = iter(self._backward((g, *tensors), *ctx.options, wanted, ctx.backend))
        else:
            gradients = iter(self._composed_gradients(g, tensors[: self._tensors], ctx, wanted))
        return tuple([next(gradients) if need else None for need in needed])

    def _composed_gradients(
        self, g: Tensor, inputs: Sequence[Any], ctx: Any, wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        """Gradients that can be differentiated again."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), without_autocast(g):
            # Aliases make these partial derivatives, although x may itself depend on a parameter.
            inputs = [t.view_as(t) if want else t for t, want in zip(inputs, wanted, strict=True)]
            y = self._composed(*inputs, *ctx.options, ctx.backend)
        chosen = [t for t, want in zip(inputs, wanted, strict=True) if want]
        return torch.autograd.grad(y, chosen, g, create_graph=create_graph)

    def _fake_gradients(self, g: Tensor, *arguments: Any) -> list[Tensor]:
        inputs, wanted = arguments[: self._tensors], arguments[-2]
        return [t.new_empty(t.shape) for t, want in zip(inputs, wanted, strict=True) if want]


def autograd_function(name: str, **rules: Callable[..., Any]) -> Any:
    """A `torch.autograd.Function` with these static methods."""
    methods = {rule: staticmethod(body) for rule, body in rules.items()}
    return type(name.partition(".")[0], (torch.autograd.Function,), methods)


def _need_no_conversion(tensors: tuple[Any, ...]) -> bool:
    """Whether all are float32 and on one device, with autocast off."""
    device = tensors[0].device
    for t in tensors:
        if t is not None and (t.dtype != torch.float32 or t.device != device):
            return False
    return not private.any_autocast_enabled()


def _autocast_enabled(x: Tensor) -> bool:
    if not private.any_autocast_enabled():
        return False
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """A context in which autocast is off for the device of x."""
    return torch.autocast(x.device.type, enabled=False) if _autocast_enabled(x) else nullcontext()


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # a call saved is a microsecond saved


def result_dtype(x: Tensor, parameters: Sequence[Tensor | None]) -> torch.dtype:
    """The dtype of a layer's result. It raises if x does not go with the parameters."""
    autocast = _autocast_enabled(x) and x.dtype != torch.float64
    for parameter in parameters:
        if parameter is None:
            continue
        if parameter.device != x.device:
            raise ValueError(f"expected the input on {parameter.device}, like the weights, got {x.device}")
        if parameter.dtype != x.dtype and not (autocast and parameter.dtype in dispatch.UP_TO_FLOAT32):
            raise TypeError(f"expected an input of {parameter.dtype}, like the weights, got {x.dtype}")
    if not autocast:
        return x.dtype
    # The C++ kernels compute in float32, so rounding their results would cost both time and accuracy.
    return torch.get_autocast_dtype("cuda") if x.is_cuda else torch.float32


def check_field(x: Tensor, channels: int, axes: int | None = None) -> None:
    """Raise unless x is `(batch, channels, *grid)`, on a grid with points and, if given, so many axes."""
    if not isinstance(x, Tensor):
        raise TypeError(f"expected a tensor, got {type(x).__name__}")
    if not x.is_floating_point():
        raise TypeError(f"expected a floating-point input, got {x.dtype}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("expected a dense tensor, got a sparse or nested one")
    shape = dispatch.shape_of(x)
    if x.ndim < 3 or shape[1] != channels or (axes is not None and x.ndim != axes + 2) or 0 in shape[1:]:
        grid = "*grid" if axes is None else ", ".join(f"n{axis + 1}" for axis in range(axes))
        raise ValueError(
            f"expected an input of shape (batch, {channels}, {grid}), channels first and with at least one "
            f"point, got {tuple(shape)}"
        )


def check_parameter(name: str, parameter: Tensor | None, *shape: int) -> None:
    """Raise unless the parameter is None or has this shape."""
    if parameter is not None and dispatch.shape_of(parameter) != shape:
        raise ValueError(f"expected a {name} of shape {shape}, got {tuple(parameter.shape)}")
