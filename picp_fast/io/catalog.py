"""The arrays in the files and folders that a user names, and the choice among them."""

import errno
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from picp_fast.io.arrays import BFLOAT16, Array
from picp_fast.io.formats import READERS, arrays_in

# Inputs and outputs by their usual names. The last three are PDEBench's, the FNO paper's and a tuple's.
USUAL_KEYS = [
    *(("x", "y"), ("X", "Y"), ("X", "y"), ("input", "output"), ("inputs", "outputs")),
    *(("input", "target"), ("inputs", "targets"), ("a", "u"), ("nu", "tensor"), ("coeff", "sol"), ("0", "1")),
]
USUAL_PATTERNS = ["{}", "*/{}", "{}/*", "{}_*", "*_{}"]
NAMES_SHOWN = 20


class Match(NamedTuple):
    array: Array
    wildcards: tuple[str, ...]  # what each * stood for


class Catalog:
    """An array's name is its key, or its file's stem if it has none, after the subfolder that it is in."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.title = str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
        self.entries: list[tuple[str, Array]] = []
        # By real path, so that no file counts twice.
        for path, folder in {path.resolve(): (path, folder) for path, folder in _files(paths)}.values():
            arrays = sorted(arrays_in(path), key=lambda array: _natural(array.name))
            self.entries += [(folder + (array.name or path.stem), array) for array in arrays]
        if not self.entries:
            raise ValueError(f"{self.title} holds no arrays")

    def find(self, key: str) -> list[Match]:
        """The arrays that `key` names, in order. A name's last part is enough, if no other shares it."""
        matches = self._matching(key)
        if not matches:
            names = {name for name, _ in self.entries if name.endswith(f"/{key}") or not key}
            matches = self._matching(names.pop()) if len(names) == 1 else []
        if not matches:
            raise ValueError(f"no array is named {key!r}. {self.listing()}")
        for array, _ in matches:
            if array.dtype.kind not in "biuf" and array.dtype != BFLOAT16:
                raise ValueError(f"{array} holds {array.dtype.name}: expected real numbers")
            if min(array.shape, default=1) < 1:
                raise ValueError(f"{array} is empty: its shape is {array.shape}")
        return matches

    def usual_keys(self, with_outputs: bool) -> tuple[str, ...]:
        """The keys of the inputs and the outputs, if their names leave no doubt."""
        largest = max(math.prod(array.shape) for _, array in self.entries)
        found = []
        for pattern in USUAL_PATTERNS:
            for pair in USUAL_KEYS:
                keys = tuple(map(pattern.format, pair))
                x, y = map(self._matching, keys)
                # Not x_train and x_test as one, and not coordinates that lie beside larger fields.
                is_numbered = all(re.search(r"\d", part) for match in x + y for part in match.wildcards)
                is_largest = any(math.prod(match.array.shape) == largest for match in x + y)
                if x and (y or not with_outputs) and is_numbered and is_largest:
                    found.append(keys if with_outputs else keys[:1])
        if len(set(found)) == 1:
            return found[0]
        if not with_outputs and len(groups := self._groups()) == 1:
            return tuple(groups)
        wanted = "the inputs and the outputs: name them with --x and --y" if with_outputs else "the inputs"
        advice = "" if with_outputs else ": name them with --x"
        if timed := next((name for name, arrays in self._groups().items() if _has_steps(arrays[0])), None):
            advice += f", as in --x '{timed}[t=0]'" + f" --y '{timed}[t=1:]'" * with_outputs
        raise ValueError(f"cannot tell which arrays are {wanted}{advice}. {self.listing()}")

    def listing(self) -> str:
        lines = []
        for name, arrays in self._groups().items():
            first = arrays[0]
            kind = "bfloat16" if first.dtype == BFLOAT16 else first.dtype.name
            notes = f" as {first.axes}" * bool(first.axes) + f", {len(arrays)} of them" * (len(arrays) > 1)
            lines.append(f"{name} {first.shape} {kind}{notes}")
        if len(lines) > NAMES_SHOWN:
            lines[NAMES_SHOWN:] = [f"{len(lines) - NAMES_SHOWN} more"]
        return f"{self.title} holds: {'; '.join(lines)}"

    def _matching(self, key: str) -> list[Match]:
        pattern = re.compile("([^/]*)".join(map(re.escape, key.split("*"))))
        found = ((pattern.fullmatch(name), array) for name, array in self.entries)
        return [Match(array, match.groups()) for match, array in found if match]

    def _groups(self) -> dict[str, list[Array]]:
        """The arrays by name. Names that differ in their first number alone become one, with a * for it."""
        numbered = defaultdict[str, list[tuple[str, Array]]](list)
        for name, array in self.entries:
            numbered[re.sub(r"\d+", "*", name, count=1)].append((name, array))
        groups = defaultdict[str, list[Array]](list)
        for pattern, entries in numbered.items():
            is_series = len({name for name, _ in entries}) > 1
            for name, array in entries:
                groups[pattern if is_series else name].append(array)
        return groups


def _files(paths: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """Each file, with its subfolder."""
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        if not path.is_dir():
            yield path, ""
            continue
        found = [file.relative_to(path) for file in path.rglob("*") if file.suffix.lower() in READERS]
        found = [file for file in found if not any(part.startswith(".") for part in file.parts)]
        if not found:
            raise ValueError(f"the folder {path} holds no file that ends in {', '.join(READERS)}")
        for file in sorted(found, key=lambda file: _natural(file.with_suffix("").as_posix())):
            if not (path / file).is_dir():
                yield path / file, "".join(f"{part}/" for part in file.parts[:-1])


def _natural(name: str) -> tuple[list[str | int], str]:
    """Sorts run_2 before run_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))], name


def _has_steps(array: Array) -> bool:
    axes = array.axes or ""
    return "x" in axes and "t" in axes and array.shape[axes.index("t")] > 1
