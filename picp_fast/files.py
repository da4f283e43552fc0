"""Atomic writes, and the container of every stored format: safetensors, a version and a JSON header."""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes) -> None:
    """Whenever the process stops, `path` holds its old content or all of the new."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def fingerprint(tensor: Tensor) -> str:
    """Shape, dtype and a hash of the values, whatever the strides and the device."""
    digest = hashlib.sha256(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')} #{digest.hexdigest()[:16]}"


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """The module's state_dict, without the Python objects that some libraries put there."""
    return {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}


@dataclass(frozen=True)
class Format:
    """One kind of stored file. `version` is the one written; every earlier one must still open."""

    name: str
    version: int

    def write(self, path: PathLike, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
        import safetensors.torch

        metadata = {"format": self.name, "version": str(self.version), "header": json.dumps(header)}
        # Copies, because safetensors refuses tied weights.
        copies = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}
        write_atomically(path, safetensors.torch.save(copies, metadata))

    def read(self, path: PathLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors, on the CPU, and the header."""
        import safetensors

        # safetensors' own errors for a folder or an unreadable file name neither the cause nor the path.
        Path(path).open("rb").close()
        try:
            with safetensors.safe_open(path, framework="pt") as file:
                metadata = file.metadata() or {}
                self._check(path, metadata)
                # Cloned, so that nothing stays mapped to the file.
                tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
            return tensors, json.loads(metadata["header"])
        except (safetensors.SafetensorError, json.JSONDecodeError, KeyError) as error:
            raise ValueError(f"{path} is damaged, or is not a {self.name} ({error})") from error

    def _check(self, path: PathLike, metadata: Mapping[str, str]) -> None:
        if metadata.get("format") != self.name:
            raise ValueError(f"{path} is not a {self.name}: its format is {metadata.get('format')!r}")
        if metadata["version"] not in map(str, range(1, self.version + 1)):
            raise ValueError(
                f"{path} has format version {metadata['version']}, and this release reads up to "
                f"{self.version}: upgrade picp_fast"
            )
