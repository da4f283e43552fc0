"""Atomic writes, and the container of every stored format: safetensors, a version and a JSON header."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

PathLike = str | os.PathLike[str]


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """A path of the same name in a hidden folder beside `path`, which is removed afterwards.

    A process holds its folder's lock for as long as it lives. So the next writer of `path` can tell the
    folder of one that was killed, and removes it.
    """
    from filelock import FileLock

    no_lock = OSError, NotImplementedError  # it is taken, or the file system has no locks
    path.parent.mkdir(parents=True, exist_ok=True)
    for other in path.parent.glob(".*.partial"):
        with suppress(*no_lock):
            if (other / path.name).exists():
                with FileLock(other / other.name, timeout=0):
                    pass
                shutil.rmtree(other)
    (folder := path.with_name(f".{uuid.uuid4().hex}.partial")).mkdir()
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        with suppress(*no_lock):
            stack.enter_context(FileLock(folder / folder.name, timeout=0))
        yield folder / path.name


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A new file's path, which becomes `path` if all goes well. Until then `path` keeps its old content."""
    with staging(Path(path)) as partial:
        yield partial
        with writing(path):
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """The system's errors, such as a full disk, name `path`."""
    try:
        yield
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error


def write_atomically(path: PathLike, content: bytes) -> None:
    """Whenever the process stops, `path` holds its old content or all of the new."""
    with writing(path), replacing(path) as partial:
        partial.write_bytes(content)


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

    def is_format_of(self, path: PathLike) -> bool:
        import safetensors

        try:
            with safetensors.safe_open(path, framework="pt") as file:
                return bool((file.metadata() or {}).get("format") == self.name)
        except safetensors.SafetensorError:
            return False

    def _check(self, path: PathLike, metadata: Mapping[str, str]) -> None:
        if metadata.get("format") != self.name:
            raise ValueError(f"{path} is not a {self.name}: its format is {metadata.get('format')!r}")
        if metadata["version"] not in map(str, range(1, self.version + 1)):
            raise ValueError(
                f"{path} has format version {metadata['version']}, and this release reads up to "
                f"{self.version}: upgrade picp_fast"
            )


def for_json(value: Any) -> Any:
    """JSON has no infinity and no NaN, so those become null."""
    match value:
        case Mapping():
            return {key: for_json(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(for_json, value))
        case float() if not math.isfinite(value):
            return None
    return str(value) if isinstance(value, Path) else value
