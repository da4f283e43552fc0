"""Fields in users' files, as a data set that reads each when it is asked for."""

import math
import operator
import os
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from picp_fast._utils.files import PathLike
from picp_fast._utils.progress import progress_bar
from picp_fast.io.arrays import Values, blamed_on, require_memory, sizes_of
from picp_fast.io.axes import GRID, LEGEND, declared_axes, resolve_axes
from picp_fast.io.catalog import Catalog
from picp_fast.io.columns import Column, align
from picp_fast.io.ranges import Cuts, parse_keys, parse_slice, picked
from picp_fast.io.unpacked import Unpacked

Keys = str | Sequence[str] | None
_TYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype("float32"),
    torch.float64: np.dtype("float64"),
}


class FieldFiles(Dataset[tuple[Tensor, ...]]):
    """The fields in files or folders. `data[i]` is `(x, y)`, each `(channels, *grid)`. A slice is a batch.

    Args:
        paths: HDF5, .npy, .npz, .pt, .mat or safetensors files, or folders of them.
        x, y: the arrays that make up the channels, such as "nu", "Vx,Vy[t=1:]" or "runs/*/u[x=::2]".
            They are not needed if the arrays have the usual names.
        axes: a letter for each axis, such as "nxyc" or "u=ntxy". n is for fields, t time and c channels.
        fields: the range to use, such as "0:800" or `slice(800, None)`.
        dimensions: of the grid, which may settle the axes.
        outputs: False reads x alone, and an item is then `(x,)`.
        progress: a bar on standard error while files are unpacked.
    """

    def __init__(
        self,
        paths: PathLike | Sequence[PathLike],
        x: Keys = None,
        y: Keys = None,
        *,
        axes: Keys = None,
        fields: slice | str | None = None,
        dimensions: int | None = None,
        outputs: bool = True,
        dtype: torch.dtype = torch.float32,
        progress: bool = False,
    ) -> None:
        files = [Path(p).absolute() for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        if not files or dtype not in _TYPES:
            raise ValueError(f"expected at least one path, and float32 or float64, got {paths} and {dtype}")
        options = {"axes": axes, "fields": fields, "dimensions": dimensions, "outputs": outputs}
        self._reopen = partial(FieldFiles, files, x, y, dtype=dtype, **options)  # type: ignore[arg-type]
        self._dtype = _TYPES[dtype]

        catalog = Catalog(files)
        sides = _keys(catalog, [x, y] if outputs else [x])
        matches = {key: catalog.find(key) for side in sides for key, _ in side}
        arrays = {key: [match.array for match in found] for key, found in matches.items()}
        declared = declared_axes(_listed(axes), arrays, is_complete=outputs)
        for key, cuts in chain(*sides):
            if "t" in cuts and key not in declared and (first := arrays[key][0]).axes is None:
                raise ValueError(
                    f"cannot tell which axis of {first}, shaped {first.shape}, is time: name them all, as in "
                    f"--axes ntxy or --axes nxyt ({LEGEND})"
                )
        letters = resolve_axes(arrays, declared, dimensions)
        self._sides = [
            _Side([Column(key, matches[key], letters[key], cuts) for key, cuts in side]) for side in sides
        ]
        self._columns = [column for side in self._sides for column in side.columns]
        align(self._columns)
        _warn_of_unused_files(catalog, self._columns)

        wanted = parse_slice(fields) if isinstance(fields, str) else fields or slice(None)
        self.indices = picked(wanted, len(self._columns[0]), f"fields of {catalog.title}")
        self.shapes = tuple(side.shape for side in self._sides)
        size = 2 * self._dtype.itemsize * sum(map(math.prod, self.shapes))
        require_memory(size, f"one field of {catalog.title}, shaped {' and '.join(map(str, self.shapes))},")
        self._unpack(progress)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: SupportsIndex | slice) -> tuple[Tensor, ...]:
        if isinstance(index, slice):
            return self._read(self.indices[index])
        return tuple(batch[0] for batch in self._read([self.indices[index]]))

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Tensor, ...]]:
        """What a DataLoader calls for a batch. Neighbours are read together."""
        return list(zip(*self._read([self.indices[index] for index in indices]), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, (self._reopen,)

    def __str__(self) -> str:
        sides = (f"{name}: {side}" for name, side in zip("xy", self._sides, strict=False))
        return "\n".join([f"{len(self)} field(s)", *sides])

    def name_of(self, index: int) -> str:
        """Where a field is stored."""
        column, position = max(self._columns, key=lambda c: "n" in c.axes), self.indices[index]
        part, fields = next(column.spans(position, position + 1))
        return part.name_of(fields.start, fields.stop)

    @property
    def coordinates(self) -> list[Values] | None:
        """The points' positions along each axis of the grid, if the files give them."""
        for part in (column.first for column in self._columns):
            if part.array.coordinates and tuple(part.grid.values()) == self.shapes[0][1:]:
                lines = []
                for axis, array in part.array.coordinates.items():
                    with blamed_on(array), array.opened() as read:
                        # The Well may give them for each trajectory.
                        lines.append(read(array.whole).reshape(-1, array.shape[-1])[0, part.ranges[axis]])
                return lines
        return None

    def _read(self, indices: Sequence[int]) -> tuple[Tensor, ...]:
        runs: list[range] = []
        for index in indices:
            if runs and runs[-1].stop == index:
                runs[-1] = range(runs[-1].start, index + 1)
            else:
                runs.append(range(index, index + 1))
        return tuple(torch.from_numpy(side.read(runs, self._dtype)) for side in self._sides)

    def _unpack(self, progress: bool) -> None:
        """Now and not on first use, so that forked workers share the copy."""
        spans = [s for column in self._columns for s in column.spans(self.indices[0], self.indices[-1] + 1)]
        if packed := [(part, fields) for part, fields in spans if not part.is_lazy]:
            store = Unpacked()
            total = sum(math.prod(sizes_of(part.box_of(fields))) for part, fields in packed)
            with progress_bar("unpacking", total, visible=progress) as update:
                for part, fields in packed:
                    part.unpack(fields, store, lambda size: update(advance=size))


class _Side:
    """The columns of x or of y, joined along the channels. One that lacks an axis is constant along it."""

    def __init__(self, columns: list[Column]) -> None:
        self.columns = columns
        grids = [column.first.grid for column in columns]
        self.grid = {a: max(grid.get(a, 1) for grid in grids) for a in GRID if any(a in g for g in grids)}
        self.shape = (sum(column.first.channels for column in columns), *self.grid.values())
        if any(size not in (1, self.grid[axis]) for grid in grids for axis, size in grid.items()):
            raise ValueError(f"expected arrays on one grid, got {self} ({LEGEND})")

    def __str__(self) -> str:
        arrays = (f"{c.key or c.first.array} {c.first.array.shape} as {c.axes}" for c in self.columns)
        return f"{self.shape[0]} channel(s) on the grid {self.shape[1:]}, from {', '.join(arrays)}"

    def read(self, runs: Sequence[range], dtype: np.dtype[Any]) -> Values:
        shape = (sum(map(len, runs)), *self.shape)
        out = None
        for place, values in self._pieces(runs, dtype):
            if values.shape == shape:  # the only piece, which needs no copy
                out = values
            else:
                out = np.empty(shape, dtype) if out is None else out
                out[place] = values
        return np.empty(shape, dtype) if out is None else out

    def _pieces(self, runs: Sequence[range], dtype: np.dtype[Any]) -> Iterator[tuple[Any, Values]]:
        channel = 0
        for column in self.columns:
            row, channels = 0, slice(channel, channel + column.first.channels)
            grid = [column.first.sizes.get(axis, 1) for axis in self.grid]
            for count, values in column.read(runs, dtype):
                yield (slice(row, row + count), channels), values.reshape(*values.shape[:2], *grid)
                row += count
            channel = channels.stop


def _listed(keys: Keys) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys or ())


def _keys(catalog: Catalog, given: Sequence[Keys]) -> list[list[tuple[str, Cuts]]]:
    sides = [[pair for text in _listed(keys) for pair in parse_keys(text)] for keys in given]
    if not any(sides):
        return [[(key, {})] for key in catalog.usual_keys(with_outputs=len(given) > 1)]
    if not all(sides):
        raise ValueError(f"give both --x and --y, or neither. {catalog.listing()}")
    return sides


def _warn_of_unused_files(catalog: Catalog, columns: Sequence[Column]) -> None:
    used = {part.array.path for column in columns for part in column.parts}
    kinds = {(path.parent, path.suffix.lower()) for path in used}
    others = {array.path for _, array in catalog.entries if array.name} - used
    if unused := sorted(path for path in others if (path.parent, path.suffix.lower()) in kinds):
        keys = ", ".join(dict.fromkeys(column.key for column in columns))
        warnings.warn(f"{len(unused)} file(s) without {keys} are left out, such as {unused[0]}", stacklevel=3)
