"""The model and the physics that a user names: by a file, or by an import path."""

import importlib.util
import inspect
import operator
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from picp_fast.io.arrays import blamed_on
from picp_fast.io.physics import read_physics
from picp_fast.physics import from_latest_state
from picp_fast.training import Surrogate
from picp_fast_cli.options import ModelSource

Model = Callable[[Tensor], Tensor]


def load_model(source: ModelSource, device: torch.device) -> Model:
    """The model on `device`. Code is run only for an import path, or for a file that the user trusts."""
    name, weights, path = source.name, source.weights, Path(source.name)
    if _is_import_path(name):
        model = imported(name, "a model")
        if weights is not None:
            network = model.model if isinstance(model, Surrogate) else model
            if not isinstance(network, nn.Module):
                raise ValueError(f"--weights needs a torch module, and {name} is a {type(network).__name__}")
            model = Surrogate.load(weights, network)
        return model.to(device) if isinstance(model, nn.Module) else model
    if weights is not None:
        raise ValueError(f"--weights goes with an import path, such as --model my_models:build, not {name}")
    if path.suffix.lower() == ".pt2":
        if not source.is_trusted:
            raise ValueError(
                f"loading {name} could run any code, as running a script does: add --trust-model if you made "
                "the file or trust its source"
            )
        return Exported(path, device)
    if path.suffix.lower() in (".pt", ".pth", ".ckpt", ".pkl", ".py"):
        raise ValueError(
            f"{name} needs your code to become a model. Give the import path of a function that builds it, "
            "such as my_models:build or my_models.py:build, or save it with torch.export as a .pt2 file"
        )
    return Surrogate.load(path).to(device)


def dtype_of(model: object) -> torch.dtype:
    """The precision to read a model's samples in."""
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    return (
        torch.float64 if any(parameter.dtype == torch.float64 for parameter in parameters) else torch.float32
    )


def load_physics(name: str, history: int = 1) -> Any:
    """The equation in a TOML file, or the one that an import path gives."""
    if name.endswith(".py"):
        raise ValueError(f"name the equation in {name}, as in --physics {name}:physics")
    physics = imported(name, "an equation") if _is_import_path(name) else read_physics(name)
    return from_latest_state(physics, history)


def load_code(paths: Mapping[str, str | None], history: int) -> dict[str, Any]:
    """The predictor's arguments that the user gave as files or import paths."""
    return {
        name: load_physics(path, history) if name == "physics" else imported(path, f"a function for --{name}")
        for name, path in paths.items()
        if path is not None
    }


class Exported(nn.Module):
    """A torch.export file as a model. If its batch size is fixed, other batches are cut and padded to it."""

    def __init__(self, path: Path, device: torch.device) -> None:
        from torch.export.passes import move_to_device_pass

        super().__init__()
        with path.open("rb") as file, blamed_on(path):
            program = move_to_device_pass(torch.export.load(file), device)
        self.model = program.module().requires_grad_(False)
        names, results = program.graph_signature.user_inputs, program.call_spec.out_spec
        if len(names) != 1 or not results.is_leaf():
            raise ValueError(f"{path} is refused: expected a model that takes one tensor and returns one")
        example = next(node.meta["val"] for node in program.graph.nodes if node.name == names[0])
        self.path, self.dtype = path, example.dtype
        self.shape = [size if isinstance(size, int) else None for size in example.shape]
        self.training = self.model.training = False  # its mode is built in

    def train(self, mode: bool = True) -> "Exported":
        return self

    def forward(self, x: Tensor) -> Tensor:
        sizes = zip(self.shape[1:], x.shape[1:], strict=True)
        if x.ndim != len(self.shape) or any(wanted not in (None, size) for wanted, size in sizes):
            expected = ", ".join("any" if size is None else str(size) for size in self.shape[1:])
            raise ValueError(
                f"{self.path} was exported for samples shaped ({expected}), got {tuple(x.shape[1:])}"
            )
        size, outputs = self.shape[0] or len(x), []
        for part in x.to(self.dtype).split(size):
            padded = torch.cat([part, part[-1:].expand(size - len(part), *part.shape[1:])])
            try:
                outputs.append(self.model(padded)[: len(part)])
            except AssertionError as error:
                raise ValueError(
                    f"{self.path} was not exported for the shape {tuple(padded.shape)}: {error}"
                ) from error
        return torch.cat(outputs)


def _is_import_path(name: str) -> bool:
    return bool(re.fullmatch(r".+:[\w.]+", name)) and not Path(name).exists()


def imported(name: str, wanted: str) -> Any:
    """The callable that `module:attribute` names, or what it gives if it takes no arguments."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise ValueError(f"expected the import path of {wanted}, such as my_code.py:name, got {name!r}")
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
        found = operator.attrgetter(attribute)(module)
        if inspect.isclass(found) or (not isinstance(found, nn.Module) and _needs_no_arguments(found)):
            found = found()
    except Exception as error:
        raise ImportError(f"cannot get {wanted} from {name}: {type(error).__name__}: {error}") from error
    if not callable(found):
        raise ValueError(f"{name} gives a {type(found).__name__}: expected {wanted}")
    return found


def _needs_no_arguments(function: Model) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True
