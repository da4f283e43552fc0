"""Loads the C++ kernels that were built for this processor, and hands tensors to them."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

_FROM_ENVIRONMENT = os.getenv("PICP_INSTRUCTION_SET")
_forced = ContextVar("instruction_set", default=_FROM_ENVIRONMENT)


@cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this processor can run, slowest first."""
    return tuple(_load("baseline").instruction_sets())


def current_instruction_set() -> str:
    """The forced instruction set, or else the fastest."""
    return _checked(_forced.get() or instruction_sets()[-1])


@contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Force the C++ kernels that this thread calls onto one instruction set."""
    token = _forced.set(_checked(name))
    try:
        yield
    finally:
        _forced.reset(token)


def call(kernel: str, *arguments: object) -> Any:
    """Run a C++ kernel on torch's threads. Tensors must be contiguous.

    Call this only from inside a registered op: elsewhere a tensor may carry a lazy sign, which DLPack drops.
    """
    function = getattr(_load(current_instruction_set()), kernel)
    return function(
        *[to_dlpack(a) if isinstance(a, Tensor) else a for a in arguments], torch.get_num_threads()
    )


@cache
def pool() -> ModuleType:
    """The library whose memory pool serves the kernels of every instruction set."""
    return _load(_checked(_FROM_ENVIRONMENT or instruction_sets()[-1]))


def _checked(name: str) -> str:
    if name not in instruction_sets():
        raise ValueError(
            f"instruction set {name!r} is not available: this processor has {instruction_sets()}"
        )
    return name


@cache
def _load(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"picp_fast_kernels.{name}")
    except ImportError as error:
        raise ImportError(
            f"picp_fast's C++ kernels did not load ({error}). Build them with `pip install .` in the "
            "project's folder."
        ) from error
