"""Plans a pass once for each shape, and from then on only allocates and launches.

Deciding what to launch takes longer than a small kernel does. So the second time that a pass meets tensors of
some layout it is recorded, and later calls run the replay. A shape that comes only once costs no recording.

A pass is a function of tensors and then options, which are hashable or lists. It needs no gradient, and
depends on nothing else but constant tables and the settings that `find` reads. A plan owns no memory but
those tables, so threads, CUDA streams and graphs can share it. It reads the weights that each call gives it.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from picp_fast._utils import private
from picp_fast.ops import constants, dispatch, native, recording

Pass = Callable[..., Any]
Tensors = Sequence[Tensor | None]

_ALIGNMENT = 16  # Triton compiles another kernel for a pointer that is no multiple of this


class Plan:
    """A pass with its options, for tensors of one layout. Call `run` with those tensors."""

    def __init__(self, function: Pass, options: tuple[Hashable, ...]) -> None:
        self._function, self._options = function, options
        self.run: Pass = self._first
        self.replay: recording.Replay | None = None

    def plain(self, *tensors: Tensor | None) -> Any:
        return self._function(*tensors, *self._options)

    def _first(self, *tensors: Tensor | None) -> Any:
        result = self.plain(*tensors)  # which also builds the tables and compiles the kernels
        self.run = self._second
        return result

    def _second(self, *tensors: Tensor | None) -> Any:
        result, self.replay = recording.record(self.plain, tensors)
        self.run = self.plain if self.replay is None else self.replay.run
        return result


def find(function: Pass, tensors: Tensors, *options: Any) -> Pass | None:
    """What runs the pass on these tensors, or None if something would miss the ops that it skips."""
    if not dispatch.unwatched() or private.any_autocast_enabled() or dispatch.transforms_active():
        return None
    if recording.active():  # its steps join those of the pass that called it
        return Plan(function, options).plain
    layouts: list[Hashable] = []
    x = None
    try:
        for t in tensors:
            if t is None:
                layouts.append(None)
            elif type(t) in dispatch.PLAIN and (address := t.data_ptr()) and t.numel() and not t.is_neg():
                x = t
                layouts.append((t.shape, t.stride(), t.dtype, t.device, address % _ALIGNMENT))
            else:
                return None
    except RuntimeError:  # it is sparse, nested or batched
        return None
    backend, precision = dispatch.forced(), private.matmul_precision()
    settings = backend, native.forced_instruction_set(), torch.get_num_threads(), precision
    plan = _plan(function, tuple([tuple(o) if type(o) is list else o for o in options]), settings, *layouts)
    if plan.replay is not None and x is not None and x.is_cuda:
        constants.used_on(x, plan.replay.constants)
    return plan.run


def run(function: Pass, tensors: Tensors, *options: Any) -> Any:
    """`function(*tensors, *options)`, by its plan if it can have one."""
    planned = find(function, tensors, *options)
    return function(*tensors, *options) if planned is None else planned(*tensors)


class PlannedOp:
    """A pass that is also a registered op, `(*tensors, *options, backend)`, for compilers and modes to see.

    `tensors`, `options` and `results` are pieces of its schema. `function` gets contiguous tensors, and
    `fake` gives empty results of the right shapes.
    """

    def __init__(
        self,
        name: str,
        tensors: Sequence[str],
        options: Sequence[str],
        results: str,
        function: Pass,
        fake: Pass,
    ) -> None:
        def contiguous(*arguments: Any) -> Any:
            return function(*[a.contiguous() if isinstance(a, Tensor) else a for a in arguments])

        def registered(*arguments: Any) -> Any:
            return run(contiguous, arguments[: len(tensors)], *arguments[len(tensors) :])

        self.planned = partial(find, contiguous)
        schema = f"{name}({', '.join([*tensors, *options])}, str backend) -> {results}"
        self.op = dispatch.define(schema, registered, fake)

    def __call__(self, tensors: Tensors, *options: Any) -> Any:
        """The result, where no gradient is needed. It skips the dispatcher unless something watches."""
        planned = self.planned(tensors, *options)
        return self.op(*tensors, *options) if planned is None else planned(*tensors)


def needs_gradient(tensors: Tensors) -> bool:
    """Whether autograd would record an op on these."""
    return torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors])  # noqa: C419


@lru_cache(maxsize=256)
def _plan(function: Pass, options: tuple[Hashable, ...], *_: Hashable) -> Plan:
    return Plan(function, options)


forget = _plan.cache_clear
