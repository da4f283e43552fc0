"""Establishes what a module does in one kind of call, and builds what replaces it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from picp_fast.adapters import comparison, conventions, fusion
from picp_fast.adapters.comparison import Noise
from picp_fast.adapters.copies import probe
from picp_fast.adapters.state import NotUnderstood, State
from picp_fast.adapters.trace import Tracer
from picp_fast.nn.hooks import has_global_hooks, has_hooks

# With these alone a layer is a polynomial in its input and weights, and two polynomials that agree on a
# random point are the same. A clamp or a threshold could hide between the points that a test tries.
_POLYNOMIAL = {
    *("fft_rfft", "fft_rfft2", "fft_rfftn", "fft_irfft", "fft_irfft2", "fft_irfftn", "fft_fft", "fft_ifft"),
    *("fft_fft2", "fft_ifft2", "fft_fftn", "fft_ifftn", "fft_fftshift", "fft_ifftshift", "roll"),
    *("einsum", "tensordot", "matmul", "mm", "bmm", "mul", "add", "add_", "sub", "neg", "sum"),
    *("slice", "select", "narrow", "alias", "view", "reshape", "permute", "transpose", "movedim", "t"),
    *("squeeze", "unsqueeze", "flatten", "expand", "cat", "stack", "pad", "contiguous", "clone", "copy_"),
    *("view_as_real", "view_as_complex", "complex", "real", "imag", "zeros", "new_zeros", "zeros_like"),
    *("fill_", "zero_", "lift_fresh", "ones", "eye", "diag", "getitem", "moveaxis", "to"),
}


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a module's `forward`."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in (*self.arguments, *self.options.values()) if isinstance(value, Tensor)]

    def randomized(self, noise: Noise) -> "Call":
        def fresh(value: Any) -> Any:
            floating = isinstance(value, Tensor) and value.is_floating_point()
            return noise.like(value).requires_grad_() if floating else value

        return Call(tuple(map(fresh, self.arguments)), {name: fresh(v) for name, v in self.options.items()})

    def on(self, module: nn.Module) -> Any:
        return module.forward(*self.arguments, **self.options)


@dataclass(frozen=True)
class Replacement:
    description: str
    run: Callable[..., Any]  # takes the module, then the call's tensors


def check_layer(module: nn.Module, call: Call) -> Replacement:
    """Finds the convention that a spectral layer follows."""
    if obstacle := conventions.obstacle(module):
        raise NotUnderstood(obstacle)
    if len(call.tensors) > 1 or not call.arguments or call.arguments[0] is not call.tensors[0]:
        raise NotUnderstood("takes more than one field")
    x = call.arguments[0]
    noise = Noise(x.device)
    subject, call = probe(module, noise.as_large_as), call.randomized(noise)
    for node in _trace(subject, call, Tracer([*call.tensors, *subject.parameters()])).nodes:
        if node.op == "call_function" and (name := node.target.__name__.partition(".")[0]) not in _POLYNOMIAL:
            raise NotUnderstood(f"runs {name}, which no spectral layer that we know does")
    guesses = conventions.guesses(subject, x.shape[2:], *call.arguments[1:], **call.options)
    return _first_that_agrees(subject, call, [Replacement(guess.name, guess) for guess in guesses], False)


def check_block(module: nn.Module, call: Call, layer_for: Callable[[nn.Module, Call], Any]) -> Replacement:
    """Traces a module and fuses its graph. `layer_for` gives a spectral layer's checked convention."""
    if torch._C._is_any_autocast_enabled():
        raise NotUnderstood("runs under autocast")
    inside = [inner for inner in module.modules() if inner is not module]
    if has_global_hooks() or any(map(has_hooks, inside)):
        raise NotUnderstood("holds a module with hooks")
    noise = Noise(call.tensors[0].device)
    subject, traced = probe(module, torch.clone), call.randomized(noise)
    names = [name for name, _ in (*subject.named_parameters(), *subject.named_buffers())]
    layers = {name: inner for name, inner in subject.named_modules() if conventions.looks_spectral(inner)}
    tracer = Tracer([*traced.tensors, *_held(subject, [*names, *layers])()])

    def run_layer(name: str, *arguments: Any, **options: Any) -> Tensor:
        tracer.check_context()
        with tracer.suspended():
            convention = layer_for(module.get_submodule(name), Call(arguments, options))
            if convention is None:
                raise NotUnderstood(f"calls {name}, which was left as it is")
            with torch.no_grad():
                y = convention(layers[name], arguments[0])
        nodes = {"convention": tracer.node(convention), "module": tracer.node(layers[name])}
        tracer.record(fusion.spectral, (), nodes | {"x": arguments[0]}, y)
        return y

    for name, layer in layers.items():
        vars(layer)["forward"] = partial(run_layer, name)
    graph = _trace(subject, traced, tracer)
    for layer in layers.values():
        del layer.forward
    description, constants = fusion.fuse(graph), tracer.constants
    forward = fx.GraphModule(nn.Module(), graph).forward

    def replacement(owner: nn.Module) -> Replacement:
        held = _held(owner, [*names, *layers])
        return Replacement(description, lambda _, *tensors: forward(*tensors, *held(), *constants))

    _first_that_agrees(subject, call.randomized(noise), [replacement(subject)], True)
    return replacement(module)


def _held(module: nn.Module, names: Sequence[str]) -> Callable[[], list[Any]]:
    """Looks up parameters, buffers and modules anew in each call, so that they can be swapped."""
    places = []
    for path, _, name in (name.rpartition(".") for name in names):
        owner = module.get_submodule(path)
        kinds = owner._parameters, owner._buffers, owner._modules
        places += [(kind, name) for kind in kinds if name in kind]
    return lambda: [kind[name] for kind, name in places]


def _trace(subject: nn.Module, call: Call, tracer: Tracer) -> fx.Graph:
    before = State(subject)
    tracer.run(partial(call.on, subject))
    if not before.holds():
        raise NotUnderstood("changes attributes or globals as it runs")
    return tracer.graph


def _first_that_agrees(
    subject: nn.Module, call: Call, candidates: list[Replacement], block: bool
) -> Replacement:
    leaves = [t for t in (*call.tensors, *subject.parameters()) if t.requires_grad]
    expected = comparison.observe(partial(call.on, subject), leaves, theirs=True)
    distances = []
    for candidate in candidates:
        actual = comparison.observe(partial(candidate.run, subject, *call.tensors), leaves)
        distances.append(comparison.distance(actual, expected))
        if distances[-1] <= comparison.tolerance(leaves[0].device, convolutions=block):
            return candidate
    raise NotUnderstood(f"differs from what we expected by {min(distances):.1e} of the norm")
