"""Loads the C++ kernels that were built for this processor, and hands tensors to them."""

import ctypes
import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from picp_fast._utils import private
from picp_fast.ops import recording

_INSTALLED = find_spec("picp_fast_kernels") is not None
_FROM_ENVIRONMENT = os.getenv("PICP_INSTRUCTION_SET")
_forced = ContextVar("instruction_set", default=_FROM_ENVIRONMENT)
forced_instruction_set = _forced.get


def available() -> bool:
    """Whether the C++ kernels were installed. If they were not, this warns once.

    Kernels that were installed but do not load count as available, so that using them raises.
    """
    if not _INSTALLED and not torch.compiler.is_compiling():
        _warn_once()
    return _INSTALLED


@cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets whose kernels this processor can run, slowest first; none without kernels."""
    return tuple(_load("baseline").instruction_sets()) if _INSTALLED else ()


def current_instruction_set() -> str:
    """The forced instruction set, or else the fastest."""
    return _checked(_forced.get() or _fastest())


@contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Force the C++ kernels that this thread calls onto one of `instruction_sets()`.

    For example, `with instruction_set("avx2"): model(x)`. `PICP_INSTRUCTION_SET` does so for a whole process.
    """
    token = _forced.set(_checked(name))
    try:
        yield
    finally:
        _forced.reset(token)


def call(kernel: str, *arguments: object) -> Any:
    """Run a C++ kernel on torch's threads. Tensors must be contiguous.

    Call this from a registered op, or after `dispatch.direct`: DLPack drops a tensor's lazy sign.
    """
    function = getattr(_load(current_instruction_set()), kernel)
    return recording.step(function, *arguments, torch.get_num_threads(), convert=to_dlpack)


def exported(value: Any) -> Any:
    """An argument for `call` that has tensors within its lists and tuples. It serves one call only."""
    if isinstance(value, (tuple, list)):
        return [item if isinstance(item, (float, int, str)) else exported(item) for item in value]
    return to_dlpack(value) if isinstance(value, Tensor) else value


@cache
def pool() -> ModuleType:
    """The library whose memory pool serves the kernels of every instruction set."""
    return _load(_checked(_FROM_ENVIRONMENT or _fastest()))


@cache
def _warn_once() -> None:
    warnings.warn(
        "picp_fast was installed without its C++ kernels, so CPU tensors take the portable path, which is "
        "plain PyTorch and slower. For the kernels, install again from a wheel, or with GCC 12 or Clang 16.",
        stacklevel=1,
    )


@cache
def _fastest() -> str:
    return _load("baseline").instruction_sets()[-1]


@cache
def _checked(name: str) -> str:
    if name not in instruction_sets():
        raise ValueError(
            f"instruction set {name!r} is not available: this processor has {instruction_sets()}"
        )
    return name


@cache
def _load(name: str) -> ModuleType:
    try:
        library = importlib.import_module(f"picp_fast_kernels.{name}")
    except ImportError as error:
        raise ImportError(
            f"picp_fast's C++ kernels did not load ({error}). Install the package again, with "
            "`pip install --force-reinstall --no-deps .` in the project's folder."
        ) from error
    library.use_threads(_parallel_for_address())
    return library


def _parallel_for_address() -> int:
    """The parallel loop of torch's C interface, or 0. It is looked up so that nothing links to torch."""
    # Windows does not search a library's dependencies for a name, as the other systems do.
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else private.EXTENSION_FILE)
    return ctypes.cast(getattr(library, "torch_parallel_for", 0), ctypes.c_void_p).value or 0
