"""Modules that run a checked replacement in place of their own `forward`, wherever they can."""

from collections.abc import Hashable
from functools import cache
from threading import RLock
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from picp_fast.adapters import checks, comparison, conventions
from picp_fast.adapters.checks import Call, Replacement
from picp_fast.adapters.state import NotUnderstood, State
from picp_fast.nn.hooks import has_global_hooks
from picp_fast.ops import dispatch

_MOST_KINDS = 256  # of calls that a module remembers
_MOST_STATES = 8  # for each of them
_checking = RLock()  # a check borrows the process's random number generators


class Ledger:
    """What is known about one module. A copy starts empty, and checks for itself."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        # For each kind of call and each of the module's last states: a replacement, or the reason for none.
        self.verdicts: dict[Hashable, tuple[tuple[State, Replacement | str], ...]] = {}
        self.changes = 0  # calls in a row that each found a new state
        self.outcomes: dict[tuple[bool, str], None] = {}  # whether it was replaced, and by what or why not

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, (self.strict,)


class Accelerated(nn.Module):
    """Comes before a module's own class, whose `forward` runs whenever no replacement may."""

    original_class: ClassVar[type[nn.Module]]
    _ledger: Ledger

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if dispatch.is_eager() and "_is_replica" not in vars(self):
            call = Call(arguments, options)
            if replacement := self._replacement(call):
                return replacement.run(self, *call.tensors)
        return super().forward(*arguments, **options)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.original_class,), self.__getstate__()

    def _replacement(self, call: Call) -> Replacement | None:
        try:
            verdict = self._verdict(call)
        except NotUnderstood as reason:
            verdict = str(reason)
        if isinstance(verdict, Replacement):
            self._ledger.outcomes[True, verdict.description] = None
            return verdict
        self._ledger.outcomes[False, verdict] = None
        if self._ledger.strict and conventions.looks_spectral(self):
            raise RuntimeError(f"{type(self).__name__} cannot be accelerated, and strict=True: it {verdict}")
        return None

    def _verdict(self, call: Call) -> Replacement | str:
        ledger, kind = self._ledger, _kind(call, self.training)
        known = ledger.verdicts.get(kind, ())
        for state, verdict in known:
            if state.holds():
                ledger.changes = 0
                return verdict
        ledger.changes += bool(known)
        if ledger.changes > _MOST_STATES and ledger.changes.bit_count() > 1:  # so check ever more rarely
            return "has attributes or globals that change with every call"
        with _checking:
            verdict = self._check(call)
            ledger.verdicts[kind] = ((State(self), verdict), *known)[:_MOST_STATES]
            if len(ledger.verdicts) > _MOST_KINDS:
                del ledger.verdicts[next(iter(ledger.verdicts))]
        return verdict

    def _check(self, call: Call) -> Replacement | str:
        x = call.tensors[0]
        if dispatch.capturing(x):
            raise NotUnderstood("was not called before its CUDA graph was captured")
        try:
            with comparison.unnoticed(x.device):
                if conventions.looks_spectral(self):
                    return checks.check_layer(self, call)
                return checks.check_block(self, call, _convention)
        except NotUnderstood as reason:
            return str(reason)
        except Exception as error:  # the module's own forward is about to run, and raises what it should
            return f"raised {type(error).__name__} in the check: {error}"


def _convention(layer: nn.Module, call: Call) -> Any:
    if not isinstance(layer, Accelerated):
        return None
    layer._ledger.changes = 0  # its block counts them: in between, the layer itself is not called
    replacement = layer._replacement(call)
    return replacement and replacement.run


def _kind(call: Call, training: bool) -> Hashable:
    """All that a module's code can branch on, apart from its state."""
    fields = call.tensors
    if not fields or fields[0].dtype != torch.float32 or not (fields[0].is_cpu or fields[0].is_cuda):
        raise NotUnderstood("got no float32 field on a CPU or a CUDA device")
    modes = training, torch.is_grad_enabled(), torch._C._is_any_autocast_enabled(), has_global_hooks()
    return modes, *map(_form, call.arguments), *[(name, _form(value)) for name, value in call.options.items()]


def _form(value: Any, nested: bool = False) -> Any:
    if type(value) in (Tensor, nn.Parameter) and not nested and value.numel():
        return value.shape, value.dtype, value.device
    if isinstance(value, (tuple, list)):
        return type(value), *[_form(item, nested=True) for item in value]
    if value is None or isinstance(value, (bool, int, float, str)):
        return type(value), value
    raise NotUnderstood(
        f"got an argument that is empty, or of a kind that we do not follow ({type(value).__name__})"
    )


@cache
def accelerated_class(original: Any) -> type[Accelerated]:
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, (Accelerated, original), names | {"original_class": original})


def _blank(original: Any) -> Accelerated:
    return object.__new__(accelerated_class(original))
