"""Decides, call by call, whether a module runs a checked replacement or its own `forward`."""

import threading
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from picp_fast._utils import private
from picp_fast.adapters import checks, compiling, unfused
from picp_fast.adapters.calls import Call, Settings
from picp_fast.adapters.checks import Verdict
from picp_fast.adapters.errors import Unsupported
from picp_fast.adapters.rewriting import NO_FFT
from picp_fast.adapters.state import State
from picp_fast.ops import dispatch

_MOST_KINDS = 256  # of calls that a module remembers
_MOST_VERDICTS = 8  # for each of them
_WAIT = 3  # calls of a new kind that run unchecked, since a check for a single call would not pay
_LONGEST_WAIT = 256
_PAID_FOR = 32  # the calls after which a check has surely paid for itself

_WAITING = Verdict(State(), "met a new shape or state, which is checked only once it recurs")

_checking = threading.Lock()  # a check briefly changes the module's attributes, and `len`


class _Thread(threading.local):
    # Whether the model's call that is under way is its first in that mode. None between calls.
    first_call: bool | None = None


thread = _Thread()


@dataclass
class _History:
    """The verdicts on one kind of call, newest first, and when the next check is due."""

    wait: int
    verdicts: tuple[Verdict, ...] = ()
    hits: int = 0  # calls since the last check that found a verdict
    misses: int = 0

    def add(self, verdict: Verdict) -> None:
        """A module whose state keeps changing is checked ever more rarely."""
        settled = not self.verdicts or self.hits >= _PAID_FOR
        self.wait = 0 if settled else min(4 * max(self.wait, _WAIT), _LONGEST_WAIT)
        self.verdicts = (verdict, *self.verdicts)[:_MOST_VERDICTS]
        self.hits = self.misses = 0


class Accelerator:
    """Runs the calls of one spectral layer or block, and remembers their checks.

    Two calls are of one kind if their settings and arguments differ only in the tensors' values. The kinds
    in a model's first call are checked at once. Later ones are checked when they recur, unless a spectral
    layer's earlier check already covers their shape.
    """

    def __init__(self, spectral: bool, strict: bool = False) -> None:
        self.spectral, self.strict = spectral, strict
        self.outcomes: dict[tuple[bool, str], None] = {}  # whether it was replaced, and by what or why not
        self.compiled = SimpleNamespace()  # the replacements that compiled graphs hold
        self._histories: dict[Hashable, _History] = {}
        self._resizable: dict[Hashable, tuple[Verdict, ...]] = {}
        self._modes: set[Hashable] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Accelerator, (self.spectral, self.strict)  # a copy checks for itself

    def run(self, module: nn.Module, call: Call) -> Any:
        """The result of `call`, by a replacement if there is one."""
        if not private.CAN_RECORD or private.transforms_active():
            return call.run()
        if torch.compiler.is_dynamo_compiling():
            return compiling.choose(self, module, call)()
        if checks.thread.is_checking:
            run_layer = checks.thread.run_layer
            return run_layer(module, call, self.verdict) if run_layer and self.spectral else call.run()
        if dispatch.exporting() and not self.spectral:  # an exporter can record a block's own code
            return call.run()
        verdict = self.verdict(module, call, may_wait=not (self.strict and self.spectral))
        if verdict.replacement:
            return verdict.replacement(module, *call.tensors)
        return unfused.run(module, call) if verdict is _WAITING and not self.spectral else call.run()

    def verdict(self, module: nn.Module, call: Call, may_wait: bool = False) -> Verdict:
        """What is known about this kind of call, after a check if one is due. It goes into the report."""
        try:
            verdict = self._find_verdict(module, call, may_wait)
        except Unsupported as reason:
            verdict = Verdict(_WAITING.state, str(reason))
        if self.spectral or verdict is not _WAITING:
            self.outcomes[verdict.replacement is not None, verdict.description] = None
        left = not verdict.replacement and verdict.description != NO_FFT
        if self.strict and self.spectral and left and not checks.thread.is_checking:
            name = type(module).__name__
            raise RuntimeError(f"{name} cannot be accelerated, and strict=True: it {verdict.description}")
        return verdict

    def meets_new_mode(self, module: nn.Module, call: Call) -> bool:
        """Whether this is the module's first call with these settings, and on this dtype and device."""
        forms = [(tensor.dtype, tensor.device) for tensor in call.tensors[:1]]
        mode = module.training, torch.is_grad_enabled(), private.any_autocast_enabled(), *forms
        is_new = mode not in self._modes
        self._modes.add(mode)
        return is_new

    def _find_verdict(self, module: nn.Module, call: Call, may_wait: bool) -> Verdict:
        signature, tensors = call.signature(), call.tensors
        settings = Settings.current(tensors[0].device)
        if dispatch.exporting() and self.spectral and not checks.thread.is_checking:
            with _checking:  # nothing is kept, since the exporter's tensors and sizes may be symbols
                return checks.check(module, call, settings, spectral=True)
        self._refuse_surroundings(settings, call)
        family, shapes = (module.training, settings, signature), tuple([t.shape for t in tensors])
        if (history := self._histories.get((family, shapes))) is None:
            first = self.meets_new_mode(module, call) if thread.first_call is None else thread.first_call
            history = _History(0 if first or settings.checkpointing else _WAIT)
            _remember(self._histories, (family, shapes), history)
        # A checkpoint's second pass must run the same operations as its first, so what is left stays so.
        if verdict := self._known(history, family, shapes[0], final=settings.checkpointing):
            return verdict
        history.misses += 1
        if history.misses > history.wait or not may_wait:
            return self._check(module, call, settings, history, family)
        if settings.checkpointing:
            history.add(Verdict(_WAITING.state, "keeps changing its state inside a checkpoint"))
            return history.verdicts[0]
        return _WAITING

    def _refuse_surroundings(self, settings: Settings, call: Call) -> None:
        if not all(tensor.numel() for tensor in call.tensors):
            raise Unsupported("got an empty tensor")
        if private.other_function_mode_active(unfused.PointwiseKernels) and not checks.thread.is_checking:
            raise Unsupported("runs under a TorchFunctionMode")
        if settings.obstacle and not self.spectral:
            raise Unsupported(settings.obstacle)

    def _known(self, history: _History, family: Hashable, shape: torch.Size, final: bool) -> Verdict | None:
        """A verdict that still stands. If `final`, a module that was once left stays so."""
        for verdict in history.verdicts:
            if (final and not verdict.replacement) or verdict.state.holds():
                history.hits += 1
                return verdict
        for general in self._resizable.get(family, ()):
            if general.resized and general.state.holds() and (resized := general.resized(shape)):
                history.add(resized)
                return resized
        return None

    def _check(
        self, module: nn.Module, call: Call, settings: Settings, history: _History, family: Hashable
    ) -> Verdict:
        if dispatch.capturing(call.tensors[0]):
            raise Unsupported("was not checked before its CUDA graph was captured")
        with nullcontext() if checks.thread.is_checking else _checking:
            if history.verdicts and history.verdicts[0].state.holds():  # another thread was first
                return history.verdicts[0]
            verdict = checks.check(module, call, settings, self.spectral)
            history.add(verdict)
        if verdict.resized:
            _remember(self._resizable, family, (verdict, *self._resizable.get(family, ()))[:_MOST_VERDICTS])
        return verdict


def _remember(memory: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    memory[key] = value
    if len(memory) > _MOST_KINDS:
        memory.pop(next(iter(memory)), None)
