"""One call of a module: its arguments, torch's settings, and random inputs of the same kind."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from picp_fast._utils import private
from picp_fast.adapters.errors import Unsupported
from picp_fast.ops import dispatch

PLAIN = {Tensor, nn.Parameter}  # a subclass may give any operation another meaning
_DTYPES = torch.float32, torch.float64, torch.complex64, torch.complex128
_CPU = torch.device("cpu")
_NOISE_PERIOD = 65_537  # a prime, so that no two axes of a tensor repeat in step


class Settings(NamedTuple):
    """Torch's settings that can change what a module's code does."""

    gradients: bool
    autocast: torch.dtype | None
    checkpointing: bool
    default_dtype: torch.dtype
    default_device: torch.device
    obstacle: str | None  # to running a traced graph in the place of that code

    @classmethod
    def current(cls, device: torch.device) -> "Settings":
        autocast = private.any_autocast_enabled() and torch.is_autocast_enabled(device.type)
        obstacle = None
        if autocast:
            obstacle = "runs under autocast"
        elif private.has_global_hooks():
            obstacle = "holds a module with hooks"
        elif dispatch.exporting():  # a graph is for one batch size, and has complex tensors
            obstacle = "is exported, and has weights in no layout that we know"
        return cls(
            torch.is_grad_enabled(),
            torch.get_autocast_dtype(device.type) if autocast else None,
            private.saved_tensors_hooks_active(),
            torch.get_default_dtype(),
            torch.get_default_device() if private.modes_active() else _CPU,
            obstacle,
        )

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        """Gives a new thread these settings, apart from checkpointing."""
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            if self.autocast:
                stack.enter_context(torch.autocast(device.type, self.autocast, cache_enabled=False))
            if self.default_device != _CPU:
                stack.enter_context(self.default_device)
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
                torch.cuda.synchronize()  # the caller's stream may still be writing the weights
            yield


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a module."""

    owner: Any  # the module
    override: Any  # its class that overrides the original `forward`
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> Any:
        """Runs the module's own code."""
        original: Any = super(self.override, self.owner)
        return original.forward(*self.arguments, **self.options)

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in (*self.arguments, *self.options.values()) if isinstance(value, Tensor)]

    def signature(self) -> Hashable:
        """All that Python can learn from the arguments, apart from the tensors' sizes."""
        tensors = self.tensors
        if not tensors or tensors[0].dtype not in _DTYPES or tensors[0].is_meta:
            raise Unsupported("got no tensor of single or double precision")
        if len(tensors) > 1 and len(set(map(id, tensors))) < len(tensors):
            raise Unsupported("got the same tensor twice")
        return *map(_form, self.arguments), *[(name, _form(value)) for name, value in self.options.items()]

    def with_tensors(self, function: Callable[[Tensor, int], Tensor]) -> "Call":
        """The same call on `function(tensor, position)` for each tensor, and on copies of its lists."""
        values = [
            function(value, position)
            if isinstance(value, Tensor)
            else copy(value)
            if type(value) is list
            else value
            for position, value in enumerate([*self.arguments, *self.options.values()])
        ]
        count = len(self.arguments)
        options = dict(zip(self.options, values[count:], strict=True))
        return Call(self.owner, self.override, tuple(values[:count]), options)

    def with_noise(self, shape: Sequence[int] | None = None) -> "Call":
        """The same call on random tensors, which have this `shape` or else their own."""
        return self.with_tensors(
            lambda t, seed: noise(t, seed, shape) if t.is_floating_point() or t.is_complex() else t.clone()
        )


def _form(value: Any, nested: bool = False) -> Any:
    if isinstance(value, Tensor) and not nested:
        plain = type(value) in PLAIN or torch.compiler.is_compiling()
        if plain and value.layout == torch.strided and not value.is_nested:
            return value.ndim, value.dtype, value.device
    elif type(value) in (tuple, list, torch.Size):
        return type(value), *[_form(item, nested=True) for item in value]
    elif value is None or type(value) in (bool, int, float, str):
        return type(value), value
    raise Unsupported(f"got an argument of a kind that we do not follow ({type(value).__name__})")


@contextmanager
def buffers_and_generators_restored(model: nn.Module) -> Iterator[None]:
    """For an extra call of the model, which must leave its buffers and torch's generators as they were."""
    buffers = [(path.rpartition("."), buffer, buffer.clone()) for path, buffer in model.named_buffers()]
    try:
        with torch.random.fork_rng(
            {parameter.device for parameter in model.parameters() if parameter.is_cuda}
        ):
            yield
    finally:
        for (owner, _, name), buffer, before in buffers:
            buffer.data.copy_(before)
            setattr(model.get_submodule(owner), name, buffer)


def noise(like: Tensor, seed: int, shape: Sequence[int] | None = None) -> Tensor:
    """Normal random values that leave torch's generator alone. They repeat, which makes large ones cheap."""
    shape = [*(like.shape if shape is None else shape), *[2] * like.is_complex()]
    count = math.prod(shape)
    period = _period().roll(7919 * seed)[:count].to(like.device, like.dtype.to_real())
    values = period.repeat(-(-count // _NOISE_PERIOD))[:count].view(shape)
    return torch.view_as_complex(values) if like.is_complex() else values


@cache
def _period() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_NOISE_PERIOD, generator=generator, dtype=torch.float32, device="cpu")
