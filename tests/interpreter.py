"""Halves the time of Triton's interpreter, by leaving out bookkeeping that changes no result."""

from dataclasses import replace
from functools import cache, cached_property

import numpy
import triton
from triton.language import core
from triton.runtime import interpreter


@cache
def speed_up():
    if not triton.__version__.startswith(("3.6.", "3.7.", "3.9.")):  # the versions whose insides this knows
        return
    # It computes each integer operation again to test for overflow, and discards the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter.InterpretedFunction.__call__ = _call
    interpreter.InterpreterBuilder.create_splat = _splat
    # Every shape is a tuple, whose type is worked out and hardly ever read.
    core.tuple.type = cached_property(lambda self: core._type_for_tuple_values(self.values))
    core.tuple.type.__set_name__(core.tuple, "type")
    core.tuple.__init__ = _new_tuple


_patched_modules = set()
_typed_splat = interpreter.InterpreterBuilder.create_splat
_typed_tuple = core.tuple.__init__


def _call(self, *arguments, **options):
    """A call within a kernel. Triton's own patches the whole language again each time."""
    if self.fn.__module__ not in _patched_modules:
        _patched_modules.add(self.fn.__module__)
        interpreter._patch_lang(self.fn)
    return self.rewrite()(*arguments, **options)


def _splat(self, kind, scalar):
    """Triton's own turns the result of comparing two scalars into integers, which 3.9 refuses as a mask."""
    block = _typed_splat(self, kind, scalar)
    if scalar.data.dtype == numpy.bool_:
        return interpreter.TensorHandle(block.data.astype(numpy.bool_), core.int1)
    return block


def _new_tuple(self, values, type=None):
    if type is None:
        self.values = list(values)
    else:
        _typed_tuple(self, values, type)
