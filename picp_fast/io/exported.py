"""A torch.export file as a model."""

import zipfile
from pathlib import Path

import torch
from torch import Tensor, nn

from picp_fast.io.arrays import blamed_on, require_memory
from picp_fast.io.inert_archive import inert_archive


class Exported(nn.Module):
    """An exported model of one tensor. If its batch size is fixed, other batches are cut and padded to it."""

    def __init__(self, path: Path, device: torch.device) -> None:
        super().__init__()
        with blamed_on(path), zipfile.ZipFile(path) as archive:
            require_memory(3 * sum(member.file_size for member in archive.infolist()), path)
            records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
        try:
            copy = inert_archive(records, device)
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise ValueError(
                f"{path} is truncated, or not from torch.export.save of torch 2.9 or later ({error!r})"
            ) from error
        except ValueError as error:
            raise ValueError(
                f"{path} is refused: {error}. If you trust it, load it in a function of yours, and give "
                "that function's import path"
            ) from error
        with blamed_on(path):
            program = torch.export.load(copy)
            self.model = program.module().requires_grad_(False)
        (name,) = program.graph_signature.user_inputs
        example = next(node.meta["val"] for node in program.graph.nodes if node.name == name)
        self.path, self.dtype = path, example.dtype
        self.shape = [size if isinstance(size, int) else None for size in example.shape]
        self.training = self.model.training = False  # its mode is built in

    def forward(self, x: Tensor) -> Tensor:
        sizes = zip(self.shape[1:], x.shape[1:], strict=True)
        if x.ndim != len(self.shape) or any(wanted not in (None, size) for wanted, size in sizes):
            expected = ", ".join("any" if size is None else str(size) for size in self.shape[1:])
            raise ValueError(
                f"{self.path} was exported for fields shaped ({expected}), got {tuple(x.shape[1:])}"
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
