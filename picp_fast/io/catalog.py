"""The arrays in the files and folders that a user names, and the choice among them."""

import errno
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from picp_fast.io.arrays import Array, require_real
from picp_fast.io.formats import READERS, arrays_in

# Inputs and outputs by their usual names. The last three are PDEBench's, the FNO paper's and a tuple's.
USUAL_KEYS = [
    *(("x", "y"), ("X", "Y"), ("X", "y"), ("input", "output"), ("inputs", "outputs")),
    *(("input", "target"), ("inputs", "targets"), ("a", "u"), ("nu", "tensor"), ("coeff", "sol"), ("0", "1")),
]
USUAL_PATTERNS = ["{}", "*/{}", "{}/*", "{}_*", "*_{}"]
NAMES_SHOWN = 20


class Key(NamedTuple):
    """One key of `--x` or `--y`, with the arrays that it names."""

    text: str
    alias: str  # the name for its channels, if the user gave one
    cuts: Mapping[str, slice]  # by an axis's letter or its dimension's name
    arrays: list[Array]
    wildcards: list[tuple[str, ...]]  # what each * stood for, by array


class Catalog:
    """All the arrays in some files and folders, by name.

    An array's name is its key, or its file's stem if it has none, after the subfolder that it is in.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.title = str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
        self.entries: list[tuple[str, Array]] = []
        # By real path, so that no file counts twice.
        for path, folder in {
            path.resolve(): (path, folder) for path, folder in files_in(paths, READERS)
        }.values():
            arrays = sorted(arrays_in(path), key=lambda array: _natural(array.name))
            self.entries += [(composed(folder + (array.name or path.stem)), array) for array in arrays]
        if not self.entries:
            raise ValueError(f"{self.title} holds no arrays")

    def find(self, text: str) -> list[Key]:
        """The keys in `text`: `Vx,Vy[t=1:,x=::2]` is two, both cut along t and x.

        Text that names an array as it stands is not split, so any name can be chosen.
        """
        text, cuts = composed(text), {}
        found = re.fullmatch(r"(.*?)\[((?:\s*\w+\s*=[^,\]]*,?)+)\]", text)
        if found and not self._named(text):
            text = found[1]
            cuts = {axis: parse_slice(part) for axis, part in re.findall(r"(\w+)\s*=([^,]*)", found[2])}
        keys = []
        for item in [text] if self._named(text) else map(str.strip, text.split(",")):
            alias, _, name = ("", "", item) if self._named(item) else item.rpartition("=")
            if not (matches := self._named(name)):
                raise ValueError(f"no array is named {name!r}. {self.listing()}")
            for array, _wildcards in matches:
                require_real(array.dtype, array)
                if min(array.shape, default=1) < 1:
                    raise ValueError(f"{array} is empty: its shape is {array.shape}")
            keys.append(Key(name, alias, cuts, [m[0] for m in matches], [m[1] for m in matches]))
        return keys

    def usual_keys(self, with_outputs: bool) -> tuple[str, ...]:
        """The keys of the inputs and the outputs, if their names leave no doubt."""
        largest = max(math.prod(array.shape) for _, array in self.entries)
        found = []
        for pattern in USUAL_PATTERNS:
            for pair in USUAL_KEYS:
                keys = tuple(map(pattern.format, pair))
                x, y = map(self._matching, keys)
                # Not x_train and x_test as one, and not coordinates that lie beside larger arrays.
                is_numbered = all(re.search(r"\d", part) for _, parts in x + y for part in parts)
                is_largest = any(math.prod(array.shape) == largest for array, _ in x + y)
                if x and (y or not with_outputs) and is_numbered and is_largest:
                    found.append(keys if with_outputs else keys[:1])
        if len(set(found)) == 1:
            return found[0]
        groups = {name: arrays[0] for name, arrays in self._groups().items()}
        data = [name for name, array in groups.items() if array.dimensions != (name,)]  # not coordinates
        if not with_outputs and len(data) == 1:
            return tuple(data)
        wanted = "the inputs and the outputs: name them with --x and --y" if with_outputs else "the inputs"
        advice = "" if with_outputs else ": name them with --x"
        if timed := next((name for name, array in groups.items() if _has_steps(array)), None):
            advice += f", as in --x '{timed}[t=0]'" + f" --y '{timed}[t=1:]'" * with_outputs
            advice += f", or with --trajectory '{timed}'"
        raise ValueError(f"cannot tell which arrays are {wanted}{advice}. {self.listing()}")

    def listing(self) -> str:
        """What the files hold, for a message."""
        lines = []
        for name, arrays in self._groups().items():
            first = arrays[0]
            notes = f" as {first.axes}" * bool(first.axes) + f", {len(arrays)} of them" * (len(arrays) > 1)
            lines.append(f"{name} {first.shape} {first.dtype.name}{notes}")
        if len(lines) > NAMES_SHOWN:
            lines[NAMES_SHOWN:] = [f"{len(lines) - NAMES_SHOWN} more"]
        return f"{self.title} holds: {'; '.join(lines)}"

    def _named(self, key: str) -> list[tuple[Array, tuple[str, ...]]]:
        """A name's last part is enough, if no other shares it."""
        if matches := self._matching(key):
            return matches
        names = {name for name, _ in self.entries if name.endswith(f"/{key}") or not key}
        return self._matching(names.pop()) if len(names) == 1 else []

    def _matching(self, key: str) -> list[tuple[Array, tuple[str, ...]]]:
        pattern = re.compile("([^/]*)".join(map(re.escape, key.split("*"))))
        found = ((pattern.fullmatch(name), array) for name, array in self.entries)
        return [(array, match.groups()) for match, array in found if match]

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


def parse_slice(text: str) -> slice:
    """An index or a range as users type it, such as `-1`, `0:800` or `::2`."""
    if re.fullmatch(r"\s*-?\d+\s*", text):
        return slice(int(text), int(text) + 1 or None)
    if not re.fullmatch(r"(-?\d+)?:(-?\d+)?(:([1-9]\d*)?)?", text.replace(" ", "")):
        raise ValueError(f"expected an index, or a range such as 0:800, 800: or ::2, got {text!r}")
    return slice(*(int(part) if part.strip() else None for part in text.split(":")))


def files_in(paths: Sequence[Path], suffixes: Collection[str]) -> Iterator[tuple[Path, str]]:
    """Each file or Zarr store, with its subfolder. Of a folder, those with these suffixes, in order."""
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        if not path.is_dir() or path.suffix.lower() == ".zarr":
            yield path, ""
            continue
        found: list[Path] = []
        for parent, folders, files in os.walk(path):
            stores = [name for name in folders if name.lower().endswith(".zarr")]
            folders[:] = [name for name in folders if name not in stores and not name.startswith(".")]
            found += (Path(parent, name).relative_to(path) for name in files + stores if name[0] != ".")
        if not (found := [file for file in found if file.suffix.lower() in suffixes]):
            raise ValueError(f"the folder {path} holds no file that ends in {', '.join(suffixes)}")
        for file in sorted(found, key=lambda file: _natural(file.with_suffix("").as_posix())):
            yield path / file, "".join(f"{part}/" for part in file.parts[:-1])


def composed(name: str) -> str:
    """An accent may be typed with its letter, and stored apart from it."""
    return unicodedata.normalize("NFC", name)


def _natural(name: str) -> tuple[list[str | int], str]:
    """Sorts run_2 before run_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))], name


def _has_steps(array: Array) -> bool:
    axes = array.axes or ""
    return "x" in axes and "t" in axes and array.shape[axes.index("t")] > 1
