"""Writes a model to a file that runs without this package: ONNX, or a torch.export program."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from picp_fast._utils.files import PathLike, replacing, writing

SUFFIXES = ".onnx", ".pt2"
_LARGEST_ONNX = 2**31 - 2**24  # bytes of tensors: protobuf's limit, less room for the graph


def export(module: nn.Module, example: Tensor | Sequence[Tensor], path: PathLike) -> None:
    """Write `module`, in eval mode, as a graph of standard ops that takes any batch size.

        export(model, x[:2], "model.onnx")

    Args:
        module: a `pf.FNO`, a `pf.Surrogate`, an accelerated model, or any module that torch can export.
        example: an input, or one for each argument, with samples on the first axis. It fixes the grid, the
            dtype and the device. Its values are not stored.
        path: a name that ends in `.onnx` or `.pt2`. If the export fails, an existing file stays as it was.

    In ONNX the input is named `x` and the result `y`; several are numbered from `x0` and `y0`. A module that
    returns a dict or a named tuple names its results itself, and its `.pt2` program returns a dict.
    """
    path, inputs = Path(path), _checked_inputs(example)
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module to export, got {type(module).__name__}")
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise ValueError(f"expected a file name that ends in {' or '.join(SUFFIXES)}, got {path.name!r}")
    if suffix == ".onnx" and find_spec("onnxscript") is None:
        raise ImportError("exporting to ONNX needs onnxscript: pip install 'picp_fast[onnx]'")
    program, outputs = _program(module, inputs)
    with writing(path), replacing(path) as partial:
        if suffix == ".onnx":
            _write_onnx(program, inputs, outputs, partial)
        else:
            with partial.open("wb") as file:  # given a path, torch would store its temporary name
                torch.export.save(program, file)


def _checked_inputs(example: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Two samples of each: torch would fix a batch of one, and a larger one only takes longer."""
    inputs = tuple(example) if isinstance(example, tuple | list) else (example,)
    if not inputs or not all(isinstance(x, Tensor) and x.ndim and len(x) for x in inputs):
        raise ValueError("expected the example to be a tensor, or several, with at least one sample each")
    return tuple(torch.stack([x[0], x[-1]]).detach() for x in inputs)


class _WithNames(nn.Module):
    """Turns a named tuple into a dict, since a file cannot hold its class."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Tensor) -> Any:
        result = self.module(*inputs)
        return result._asdict() if hasattr(result, "_asdict") else result


def _program(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[torch.export.ExportedProgram, list[str]]:
    """The program, and the names of its results."""
    modes = {part: part.training for part in module.modules()}
    try:
        named = _WithNames(module).eval()
        with torch.no_grad():
            result = named(*inputs)  # bad input gets the module's own error here, and not the tracer's
            batch = tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs)
            program = torch.export.export(named, inputs, dynamic_shapes=(batch,), strict=False)
    finally:
        for part, training in modes.items():
            part.training = training
    # A file that is passed on should hold neither the user's samples nor the paths on their machine.
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    if isinstance(result, Mapping):
        return program, list(result)
    return program, _numbered("y", 1 if isinstance(result, Tensor) else len(result))


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}{index}" for index in range(count)]


def _write_onnx(
    program: torch.export.ExportedProgram, inputs: tuple[Tensor, ...], outputs: list[str], path: Path
) -> None:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    from onnxscript import optimizer

    tensors = [
        t for t in (*program.state_dict.values(), *program.constants.values()) if isinstance(t, Tensor)
    ]
    if (size := sum(tensor.nbytes for tensor in tensors)) > _LARGEST_ONNX:
        raise ValueError(f"one ONNX file holds up to 2 GiB, and this model has {size / 2**30:.1f}: use .pt2")
    # The default optimizer takes x + 1e-9 and x * 1.000001 for x, which is wrong in small units.
    with _quietly():
        exported = torch.onnx.export(
            program,
            input_names=_numbered("x", len(inputs)),
            output_names=outputs,
            dynamic_shapes=tuple({0: "batch"} for _ in inputs),
            optimize=False,
            verbose=False,
        )
        assert exported is not None
        optimizer.fold_constants(exported.model)
    optimizer.remove_unused_nodes(exported.model)
    ClearMetadataAndDocStringPass()(exported.model)  # notes for debugging torch, as large as a small model
    exported.save(path, external_data=False)


@contextmanager
def _quietly() -> Iterator[None]:
    """Without the exporter's remarks on torchvision, on what it folds, and on its own deprecated code."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript"))}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*LeafSpec")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
