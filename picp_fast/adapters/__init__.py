"""Runs other libraries' FNOs on our kernels.

`accelerate` returns a `View` of the model (accelerated.py). In it each spectral layer and block has an
`Accelerator` (accelerator.py), which runs a replacement for as long as the verdict of a check stands. A
check (checks.py) records the module's operations (trace.py), the Python values that it reads (state.py), and
what it assumes about its input's shape (sizes.py). A layer of a known layout then becomes one op
(conventions.py). Any other layer, and any block, has its graph rewritten (rewriting/).
"""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import nn

from picp_fast.adapters.accelerated import view_of_model
from picp_fast.adapters.calls import buffers_and_generators_restored
from picp_fast.adapters.report import acceleration_report

__all__ = ["accelerate", "acceleration_report"]

_WRAPPERS = torch.jit.ScriptModule, nn.parallel.DistributedDataParallel


def accelerate[Model: nn.Module](model: Model, strict: bool = False, example: Any = None) -> Model:
    """The same model, with its Fourier layers running on our kernels.

    It serves neuraloperator's and PhysicsNeMo's FNOs, the classic FNO, and any layer that keeps a few modes
    of `torch.fft`. The result shares all its parameters, submodules, hooks and attributes with `model`, so a
    change to either shows in both. It gives the same outputs and gradients, up to rounding. Calling `model`
    still runs the original code.

    Each spectral layer, each block around one and each stack of 1x1 convolutions is first checked against its
    own code. Where there is any doubt, that code runs. `acceleration_report` tells what was replaced.

        fast = pf.accelerate(neuralop.models.FNO((16, 16), 1, 1, hidden_channels=32))
        y = fast(x)

    Args:
        model: any module, before it is wrapped in DDP or `torch.compile`.
        strict: raise if there is no spectral layer, or if one must be left, now or in a later call.
        example: the input for a first call, made now: a tensor, a tuple of arguments or a dict of them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if hasattr(model, "_orig_mod") or isinstance(model, _WRAPPERS):
        raise TypeError(
            f"expected the model itself, got a {type(model).__name__}: accelerate before wrapping it"
        )
    fast = view_of_model(model, strict)
    if example is not None:
        with buffers_and_generators_restored(fast):
            if isinstance(example, Mapping):
                fast(**example)
            else:
                fast(*example if isinstance(example, tuple) else [example])
    layers = [entry for entry in acceleration_report(fast) if entry.spectral]
    if strict and (not layers or any(entry.left for entry in layers)):
        found = "; ".join(str(entry) for entry in layers if entry.left) or "no spectral layer was found"
        raise RuntimeError(f"strict=True, but {found}")
    return cast(Model, fast)
