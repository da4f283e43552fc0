"""The model that a user names: one of our files, a torch.export file, or an import path."""

import importlib.util
import inspect
import operator
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from picp_fast.io.exported import Exported
from picp_fast.training import Surrogate

Model = Callable[[Tensor], Tensor]


def load_model(name: str, weights: Path | None, device: torch.device) -> Model:
    """`weights` is a surrogate's file, for an architecture that `name` imports."""
    path = Path(name)
    if not path.exists() and (found := re.fullmatch(r"(.+):([\w.]+)", name)):
        model = _imported(*found.groups())
        if weights is not None:
            network = model.model if isinstance(model, Surrogate) else model
            if not isinstance(network, nn.Module):
                raise ValueError(f"--weights needs a torch module, and {name} is a {type(network).__name__}")
            model = Surrogate.load(weights, network)
        return model.to(device) if isinstance(model, nn.Module) else model
    if weights is not None:
        raise ValueError(f"--weights goes with an import path, such as --model my_models:build, not {name}")
    if path.suffix.lower() == ".pt2":
        return Exported(path, device)
    if path.suffix.lower() in (".pt", ".pth", ".ckpt", ".pkl", ".py"):
        raise ValueError(
            f"{name} needs your code to become a model. Give the import path of a function that builds it, "
            "such as my_models:build or my_models.py:build, or save it with torch.export as a .pt2 file"
        )
    return Surrogate.load(path).to(device)


def _imported(source: str, attribute: str) -> Model:
    """A model, or what a function or class without arguments gives. Only this runs the user's code."""
    is_file = source.endswith(".py")
    sys.path.insert(0, str(Path(source).absolute().parent if is_file else Path.cwd()))
    try:
        if is_file:
            spec = importlib.util.spec_from_file_location(f"_picp_{Path(source).stem}", source)
            assert spec is not None and spec.loader is not None  # noqa: PT018
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(source)
        model = operator.attrgetter(attribute)(module)
        if inspect.isclass(model) or (not isinstance(model, nn.Module) and _needs_no_arguments(model)):
            model = model()
    except Exception as error:
        raise ImportError(f"cannot get a model from {source}:{attribute}: {error!r}") from error
    if not callable(model):
        raise ValueError(f"{source}:{attribute} gives a {type(model).__name__}: expected a model")
    return model


def _needs_no_arguments(function: Model) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True
