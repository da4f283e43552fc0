"""Keeps generated samples on disk, one block to a file, so that a stopped job resumes too."""

import hashlib
import warnings
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from torch import Tensor

from picp_fast._utils.files import Format, PathLike
from picp_fast._utils.hashes import fingerprint, without_addresses

FORMAT = Format("picp_fast block of fields", version=1)


class Cache:
    """The blocks of one data set. Without a `root`, it holds nothing.

    Its folder is named after `name` and a hash of the description, of the code that makes samples and of the
    libraries' versions. Nobody has to remember to raise a number when a generator changes.
    """

    def __init__(self, root: PathLike | None, name: str, description: str) -> None:
        self._folder, self._writable = None, True
        if root is not None:
            key = hashlib.sha256(f"{without_addresses(description)} {_code()}".encode()).hexdigest()[:16]
            self._folder = Path(root).expanduser() / f"{name}-{key}"

    def read(self, first: int) -> tuple[Tensor, Tensor] | None:
        """The block that starts at that sample. One that is damaged or misplaced counts as absent."""
        if self._folder is None:
            return None
        try:
            tensors, header = FORMAT.read(path := self._folder / f"{first}.safetensors")
            samples = tensors["x"], tensors["y"]
        except (OSError, ValueError, KeyError):
            return None
        return samples if header == _header(path, samples) else None

    def write(self, first: int, samples: tuple[Tensor, Tensor]) -> None:
        if self._folder is None or not self._writable:
            return
        path = self._folder / f"{first}.safetensors"
        try:
            FORMAT.write(path, {"x": samples[0], "y": samples[1]}, _header(path, samples))
        except OSError as error:  # the samples themselves are fine
            self._writable = False
            warnings.warn(f"the generated samples are not cached: {error}", stacklevel=3)


def _header(path: Path, samples: tuple[Tensor, Tensor]) -> dict[str, str]:
    return {
        "block": f"{path.parent.name}/{path.stem}",
        "x": fingerprint(samples[0]),
        "y": fingerprint(samples[1]),
    }


@cache
def _code() -> str:
    parts = "scenarios", "physics", "physics/solvers", "ops/banded", "ops/diffusion", "ops/elasticity"
    paths = [path for part in parts for path in sorted((Path(__file__).parents[1] / part).glob("*.py"))]
    if kernels := find_spec("picp_fast_kernels"):  # multigrid is in there. A GPU needs no build.
        for folder in kernels.submodule_search_locations or ():
            paths += sorted(Path(folder).glob("*.so"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths))
    return " ".join([digest.hexdigest(), *map(metadata.version, ["numpy", "scipy", "torch"])])
