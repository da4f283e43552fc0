"""Finds out what a module does in one kind of call, and builds what replaces it."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from picp_fast._utils.threads import in_new_thread
from picp_fast.adapters import conventions, rewriting
from picp_fast.adapters.calls import PLAIN, Call, Settings, noise
from picp_fast.adapters.errors import Unsupported
from picp_fast.adapters.rewriting import steps
from picp_fast.adapters.sizes import Conditions, Shape
from picp_fast.adapters.state import State, unwatched
from picp_fast.adapters.trace import Tracer
from picp_fast.adapters.wiring import Convention, Guess
from picp_fast.ops import dispatch, plans

# With these alone a layer is a polynomial in its input and weights, and two polynomials that agree on a
# random point are the same, gradients included. A clamp could hide between the points that a test tries.
_POLYNOMIAL = {
    *("fft_rfft", "fft_rfft2", "fft_rfftn", "fft_irfft", "fft_irfft2", "fft_irfftn", "fft_fft", "fft_ifft"),
    *("fft_fft2", "fft_ifft2", "fft_fftn", "fft_ifftn", "fft_fftshift", "fft_ifftshift", "roll"),
    *("einsum", "tensordot", "matmul", "mm", "bmm", "mul", "add", "add_", "sub", "neg", "sum"),
    *("slice", "select", "narrow", "alias", "view", "reshape", "permute", "transpose", "movedim", "t"),
    *("squeeze", "unsqueeze", "flatten", "expand", "cat", "stack", "pad", "contiguous", "clone", "copy_"),
    *("view_as_real", "view_as_complex", "complex", "real", "imag", "zeros", "new_zeros", "zeros_like"),
    *("fill_", "zero_", "ones", "eye", "diag", "getitem", "moveaxis", "to"),
}


@dataclass(frozen=True)
class Verdict:
    """The result of a check. It stands for as long as `state` holds."""

    state: State
    description: str  # of the replacement, or why there is none
    replacement: Callable[..., Any] | None = None  # takes the module, then the call's tensors
    resized: Callable[[Shape], "Verdict | None"] | None = (
        None  # for another input shape that the check covers
    )


# Gives the verdict on a call of a spectral layer, from a new check if need be.
Judge = Callable[[nn.Module, Call], Verdict]


class _Thread(threading.local):
    is_checking = False
    # In a block's check, this runs in the place of each spectral layer.
    run_layer: Callable[[nn.Module, Call, Judge], Any] | None = None


thread = _Thread()


def check(module: nn.Module, call: Call, settings: Settings, spectral: bool) -> Verdict:
    """Checks a spectral layer or a block, and leaves no mark on it."""
    return in_new_thread(partial(_check, module, call, settings, spectral))


def _check(module: nn.Module, call: Call, settings: Settings, spectral: bool) -> Verdict:
    """A layer is first tried as one of a known layout, which is faster and serves many shapes."""
    thread.is_checking = True
    with settings.applied(call.tensors[0].device):
        if spectral:
            verdict = _concluded(partial(_check_layout, module, call))
            if verdict.replacement or conventions.obstacle(module):
                return verdict
            if settings.obstacle:
                return replace(verdict, description=settings.obstacle)
        return _concluded(partial(_check_graph, module, call, spectral))


def _concluded(attempt: Callable[[State], Verdict]) -> Verdict:
    state = State()
    try:
        return attempt(state)
    except Unsupported as reason:
        return Verdict(state, str(reason))
    except Exception as error:  # the module's own forward is about to run, and raises what it should
        return Verdict(state, f"raised {type(error).__name__} in the check: {error}")
    finally:
        state.finish()


class _Trial(NamedTuple):
    """A traced run of a layer's own code, on a random input and random weights."""

    x: Tensor
    results: list[Tensor]
    tracer: Tracer
    conditions: Conditions


def _check_layout(module: nn.Module, call: Call, state: State) -> Verdict:
    """Finds the convention that a spectral layer follows, for as many input shapes as it can."""
    if obstacle := state.watch(module, partial(conventions.obstacle, module)):
        raise Unsupported(obstacle)
    x, *others = call.arguments or [None]
    guesses = list(conventions.guesses(module, *others, **call.options))
    if not guesses or len(call.tensors) > 1 or x is not call.tensors[0]:
        raise Unsupported("has no layout that we know")
    weights = {id(p): noise(p, seed) for seed, p in enumerate(module.parameters(), 1)}
    attempt = partial(_trial, module, call, state, weights)
    # cuFFT picks its algorithm by grid and batch, and some read imaginary parts that should be zero.
    for shapes, smallest in _test_shapes(x, guesses[0].smallest_grid) if x.is_cpu else ():
        with suppress(Unsupported, Exception):  # perhaps it is the small shape that fails
            trials = [attempt(shape) for shape in shapes]
            covers = partial(_covers, shapes[0], smallest, [trial.conditions for trial in trials])
            if covers(x.shape):
                guess = _first_that_agrees(module, guesses, trials)
                resized = partial(_resized, state, guess, covers)
                return replace(_layer_verdict(state, guess, x.shape), resized=resized)
    trial = attempt([int(size) for size in x.shape], track_sizes=False)
    return _layer_verdict(state, _first_that_agrees(module, guesses, [trial]), x.shape)


def _test_shapes(x: Tensor, smallest_grid: Shape) -> Iterator[tuple[list[Shape], list[int | None]]]:
    """Pairs of small shapes that may stand for many, and the least size of each axis in which they differ.

    First the batch and the grid vary, then the batch alone. An axis that is too short for all modes behaves
    differently at each length.
    """
    channels, *grid = map(int, x.shape[1:])
    fixed: list[int | None] = [None] * len(grid)
    free = [least if size >= least else None for size, least in zip(grid, smallest_grid, strict=True)]
    for smallest in [free, fixed] if free != fixed else [fixed]:
        # One grid is even and the other odd, and they are not both square.
        even, odd = [1, channels], [2, channels]
        for axis, (size, least) in enumerate(zip(grid, smallest, strict=True)):
            even.append(least + least % 2 + 2 * axis if least else size)
            odd.append(least + 1 - least % 2 + 2 * (len(grid) - 1 - axis) if least else size)
        yield [even, odd], [1, None, *smallest]


def _covers(tested: Shape, smallest: Sequence[int | None], paths: list[Conditions], shape: Shape) -> bool:
    sizes = zip(shape, tested, smallest, strict=True)
    in_range = all(size >= least if least else size == same for size, same, least in sizes)
    return in_range and all(path.complete for path in paths) and any(path.hold_for(shape) for path in paths)


def _resized(state: State, guess: Guess, covers: Callable[[Shape], bool], shape: Shape) -> Verdict | None:
    return _layer_verdict(state, guess, shape) if covers(shape) else None


def _layer_verdict(state: State, guess: Guess, shape: Shape) -> Verdict:
    convention = guess.on_grid(tuple(map(int, shape[2:])))
    return Verdict(state, convention.name, convention)


def _trial(
    module: nn.Module,
    call: Call,
    state: State,
    weights: dict[int, Tensor],
    shape: Shape,
    track_sizes: bool = True,
) -> _Trial:
    call = call.with_noise(shape)
    tracer, conditions = Tracer(call.tensors, weights), Conditions(call.tensors[0])

    def forward() -> Any:
        with conditions.watching() if track_sizes else nullcontext():
            return call.run()

    results = state.watch(module, partial(tracer.run, forward))
    for node in tracer.graph.nodes:
        if node.op == "call_function" and (name := node.target.__name__.partition(".")[0]) not in _POLYNOMIAL:
            raise Unsupported(f"runs {name}, which no spectral layer that we know does")
    if any(id(value) not in weights and state.has_found(value) for value in tracer.held):
        raise Unsupported("uses a tensor that is not one of its parameters")
    return _Trial(call.tensors[0], results, tracer, conditions)


def _first_that_agrees(module: nn.Module, guesses: list[Guess], trials: list[_Trial]) -> Guess:
    def error(guess: Guess, trial: _Trial) -> float:
        convention = guess.on_grid(trial.x.shape[2:])
        return _relative_error(trial.tracer.rerun(partial(convention, module, trial.x)), trial.results)

    errors = []
    for guess in guesses:
        errors.append(max(error(guess, trial) for trial in trials))
        if errors[-1] <= _tolerance(trials[0].x, convolutions=False):
            return guess
    raise Unsupported(f"differs from what we expected by {min(errors):.1e} of the norm")


def _check_graph(module: nn.Module, call: Call, spectral: bool, state: State) -> Verdict:
    """Traces a spectral layer of any design, or a block, and rewrites its graph."""
    call = call.with_noise()
    tracer, signature = Tracer(call.tensors, _telling_weights(module) if spectral else None), call.signature()
    getters: dict[int, Callable[[], Any]] = {}  # of what the graph takes besides the call's tensors, by id
    thread.run_layer = partial(_record_layer, tracer, state, getters)

    def forward() -> Any:
        before = [getattr(*weight) for weight in state.derived]
        result = call.run()
        for (owner, name), old in zip(state.derived, before, strict=True):
            if (new := getattr(owner, name)) is not old:
                tracer.record(steps.store, (tracer.node(owner), name, new), {}, None).meta["effect"] = True
        return result

    expected = state.watch(module, partial(tracer.run, forward))
    if call.signature() != signature:
        raise Unsupported("changes a list that it is given")
    description = rewriting.rewrite(tracer.graph, spectral)
    # Parameters and buffers are looked up in each call, so that they can be swapped.
    places = {id(value): state.place_of(value) or ({"": value}, "") for value in tracer.held}
    replacement = _runner(
        tracer.graph, [getters.get(key) or _getter(*place) for key, place in places.items()]
    )
    with state.derived_restored():
        actual = tracer.rerun(partial(replacement, module, *call.tensors))
    if (error := _relative_error(actual, expected)) > _tolerance(call.tensors[0], convolutions=True):
        raise Unsupported(f"differs from its fused form by {error:.1e} of the norm")
    if tracer.sharing(actual) != tracer.sharing(expected):
        raise Unsupported(
            "returns a copy where its fused form would return the tensor itself, or the reverse"
        )
    return Verdict(state, description, replacement)


def _getter(holder: dict[str, Any], name: str) -> Callable[[], Any]:
    return lambda: holder[name]


def _runner(graph: fx.Graph, getters: list[Callable[[], Any]]) -> Callable[..., Any]:
    """Runs the graph: as one plan, if it needs no gradient and only computes a tensor."""
    forward = fx.GraphModule(nn.Module(), graph).forward
    plannable = isinstance(graph.output_node().args[0], fx.Node) and not any(
        "effect" in n.meta for n in graph.nodes
    )

    def replacement(module: nn.Module, *tensors: Tensor) -> Any:
        inputs = *tensors, *[getter() for getter in getters]
        on_kernels = (
            plannable and dispatch.choose(tensors[0], (torch.float32, torch.complex64)) != "reference"
        )
        return (
            plans.run(forward, inputs)
            if on_kernels and not plans.needs_gradient(inputs)
            else forward(*inputs)
        )

    return replacement


def _telling_weights(layer: nn.Module) -> dict[int, Tensor]:
    """Stand-ins that keep a signal's size. A new layer's weights are small enough to hide a fault."""
    weights = [
        p for p in layer.parameters() if type(p) in PLAIN and (p.is_floating_point() or p.is_complex())
    ]
    return {id(p): noise(p, seed) / max((1, *p.shape[:2])) ** 0.5 for seed, p in enumerate(weights, 100)}


def _record_layer(
    tracer: Tracer, state: State, getters: dict[int, Any], layer: nn.Module, call: Call, judge: Judge
) -> Any:
    """A layer of a known layout is one node. Any other becomes part of the block's graph."""
    tracer.check_settings()
    with tracer.paused(), unwatched():
        verdict = judge(layer, call)
        state.include(verdict.state)
        if not (verdict.replacement or verdict.description in (rewriting.NO_FFT, rewriting.TOO_MANY_MODES)):
            tracer.refuse(f"calls a {type(layer).__name__} that was left as it is")
        if isinstance(convention := verdict.replacement, Convention):
            x, matrices, bias = call.tensors[0], convention.weight(layer), layer._parameters.get("bias")
            getters[id(matrices)], y = partial(convention.weight, layer), convention(layer, x)
            layout = {"frequencies": convention.frequencies, "output_shape": convention.output_shape}
            tracer.record(steps.spectral, (), {"x": x, "matrices": matrices, "bias": bias, **layout}, y)
            return y
    return call.run()


def _relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """The largest among the tensors, each relative to its norm."""
    if [(t.shape, t.dtype) for t in actual] != [(t.shape, t.dtype) for t in expected]:
        return math.inf
    errors = [_norm(a - b) / max(_norm(b), 1e-30) for a, b in zip(actual, expected, strict=True)]
    return math.inf if any(map(math.isnan, errors)) else max(errors, default=0)


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(steps.as_real(tensor) if tensor.is_complex() else tensor * 1.0).item()


def _tolerance(x: Tensor, convolutions: bool) -> float:
    """Both sides round, and on a GPU either may be allowed TF32."""
    if x.dtype.to_real() == torch.float64:
        return 1e-12
    backends = [torch.backends.cuda.matmul, *[torch.backends.cudnn.conv] * convolutions]  # type: ignore[attr-defined]
    return 5e-3 if x.is_cuda and any(backend.fp32_precision == "tf32" for backend in backends) else 2e-5
