"""Meshes and point clouds, one to a file, through meshio."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from picp_fast._utils.files import PathLike, replacing, writing
from picp_fast.io.arrays import Values, blamed_on
from picp_fast.io.catalog import composed, files_in, parse_slice
from picp_fast.io.channels import check_names
from picp_fast.io.columns import picked

FORMATS = {".vtu": "vtu", ".vtk": "vtk", ".msh": "gmsh", ".xdmf": "xdmf"}
VERSION_NOTE, VERSION = "picp_fast_bands_version", 1  # what marks a VTK file as ours
POINTS = "points"  # the key of the coordinates

# Each kind of cell as simplices of its corners, which come first among the nodes of a higher-order cell.
_SIMPLICES = {
    "line": ["01"],
    "triangle": ["012"],
    "quad": ["012", "023"],
    "tetra": ["0123"],
    "pyramid": ["0124", "0234"],
    "wedge": ["0123", "1234", "2345"],
    "hexahedron": ["0126", "0236", "0376", "0746", "0456", "0516"],
}


class MeshFiles(Dataset[dict[str, Any]]):
    """A torch data set of meshes or point clouds, one to a file, whose sizes may differ.

    `data[i]` is a dict: "x" and "y" are `(channels, points)`, and "point_weights" is the length, area or
    volume that each point stands for, so that coverage is a share of the domain. If the arrays are cell
    data, the "points" are the cells' centres.

        data = pf.MeshFiles("solutions/", x="points,conductivity", y="temperature", fields="800:")

    Args:
        paths: .vtu, .vtk, .msh or .xdmf files, or folders of them.
        x: the arrays that make up the input's channels, such as "points,conductivity". "points" is the
            coordinates, and the default.
        y: likewise for the solution.
        fields: the files to use, such as "0:800" or `slice(800, None)`.
        inputs: a function `(mesh, x)` of the `meshio.Mesh` and that tensor, which gives the model's input
            in its place: a dict of tensors for a graph network, say.
        outputs: False leaves out "y".
        dtype: of the tensors.
    """

    def __init__(
        self,
        paths: PathLike | Sequence[PathLike],
        x: str | Sequence[str] | None = None,
        y: str | Sequence[str] | None = None,
        *,
        fields: slice | str | None = None,
        inputs: Callable[[Any, Tensor], Any] | None = None,
        outputs: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        given = [Path(p).absolute() for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        self.paths = list({path.resolve(): path for path, _ in files_in(given, FORMATS)}.values())
        wanted = parse_slice(fields) if isinstance(fields, str) else fields or slice(None)
        self.indices = picked(wanted, len(self.paths), f"meshes of {given[0]}")
        self._inputs, self._dtype = inputs, dtype

        mesh = self.mesh(0)
        names = {*map(composed, [POINTS, *mesh.point_data, *mesh.cell_data])}
        if outputs and not y:
            raise ValueError(
                f"name the outputs with --y. {self.name_of(0)} holds: {', '.join(sorted(names))}"
            )
        sides = [_keys(x or POINTS, names), _keys(y or (), names) if outputs else []]
        self._keys = [[key for _, key in side] for side in sides]
        arrays = {key for side in self._keys for key in side} - {POINTS}
        self.on_cells = bool(
            arrays.difference(map(composed, mesh.point_data)) & {*map(composed, mesh.cell_data)}
        )
        # Files hold three coordinates, even of a flat mesh.
        self._dimensions = 1 + max(np.flatnonzero(np.ptp(mesh.points, axis=0)), default=0)

        widths = {key: len(self._array(mesh, key, 0)) for side in self._keys for key in side}
        x_names, y_names = (
            tuple(name + f"[{i}]" * (widths[key] > 1) for name, key in side for i in range(widths[key]))
            for side in sides
        )
        self.channel_names, self._widths = (x_names, y_names), widths
        self.shapes = tuple((len(side), None) for side in self.channel_names if side)
        self._unused = [names - {*side} for side in self._keys]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int | slice) -> dict[str, Any]:
        if isinstance(index, slice):
            return default_collate([self[position] for position in range(len(self))[index]])
        mesh = self.mesh(index)
        item: dict[str, Any] = {}
        for side, keys in zip("xy", self._keys, strict=True):
            for key, values in (arrays := {key: self._array(mesh, key, index) for key in keys}).items():
                if len(values) != self._widths[key]:
                    raise ValueError(
                        f"{key!r} in {self.name_of(index)} has {len(values)} components, and the first "
                        f"mesh's has {self._widths[key]}"
                    )
            if keys:
                item[side] = torch.from_numpy(np.concatenate([arrays[key] for key in keys])).to(self._dtype)
        if self._inputs is not None:
            item["x"] = self._inputs(mesh, item["x"])
        with blamed_on(self.name_of(index)):
            return item | {"point_weights": torch.from_numpy(_weights(mesh, self.on_cells)).to(self._dtype)}

    def __str__(self) -> str:
        place = "cells" if self.on_cells else "points"
        sides = zip("xy", self.channel_names, strict=True)
        lines = (f"{side}: {', '.join(names)}, on the {place}" for side, names in sides if names)
        return "\n".join([f"{len(self)} mesh(es)", *lines])

    def mesh(self, index: int) -> Any:
        """The `meshio.Mesh` of a sample."""
        import meshio

        path = self.paths[self.indices[index]]
        if path.suffix.lower() not in FORMATS:
            raise ValueError(f"cannot tell the format of {path}: expected one of {', '.join(FORMATS)}")
        with blamed_on(path):  # not meshio.read, which ends the process if it fails
            return getattr(meshio, FORMATS[path.suffix.lower()]).read(str(path))

    def points(self, index: int) -> Values:
        """Where a sample's values lie, as (dimensions, points)."""
        return self._array(self.mesh(index), POINTS, index)

    def name_of(self, index: int) -> str:
        """The file of a sample."""
        return str(self.paths[self.indices[index]])

    def check_channel_names(self, expected: Sequence[Sequence[str]]) -> None:
        """Compare `channel_names` with those of a model or a calibration, as `FieldFiles` does."""
        for arguments in zip("xy", self.channel_names, expected, self._unused, strict=False):
            check_names(*arguments)

    def check_for_calibration(self, needs_even_grid: bool) -> None:
        """Refuse an equation that is discretised on a grid."""
        if needs_even_grid:
            raise ValueError("the built-in equations need a grid: on meshes, give a residual of your own")

    def _array(self, mesh: Any, key: str, index: int) -> Values:
        """(components, points)."""
        stored = mesh.cell_data if self.on_cells else mesh.point_data
        arrays = {composed(name): values for name, values in stored.items()}
        if key in arrays:
            blocks = _domain(mesh) if self.on_cells else ()
            values = np.concatenate([arrays[key][b] for b in blocks]) if blocks else arrays[key]
        elif key == POINTS:
            values = mesh.points[:, : self._dimensions]
            if np.ptp(mesh.points[:, self._dimensions :], axis=0).any():
                raise ValueError(f"{self.name_of(index)} has more dimensions than the first mesh")
            if self.on_cells:
                values = np.concatenate([values[mesh.cells[block].data].mean(1) for block in _domain(mesh)])
        else:
            kind = "cell" if self.on_cells else "point"
            raise ValueError(f"{self.name_of(index)} has no {kind} data {key!r}: it has {sorted(arrays)}")
        if not np.isfinite(values).all():
            raise ValueError(f"{key!r} in {self.name_of(index)} holds NaN or an infinity")
        return np.ascontiguousarray(values.reshape(len(values), -1).T, np.float64)


def write_mesh(path: PathLike, mesh: Any, band: Any, sample: int = 0, on_cells: bool | None = None) -> None:
    """Write one sample's band on its mesh, as a .vtu file for ParaView.

    Args:
        path: a name that ends in .vtu.
        mesh: a `meshio.Mesh`, such as `data.mesh(i)` or `meshio.Mesh(points, [("triangle", triangles)])`.
        band: a `pf.Band`, or a dict of arrays, shaped (samples, channels, points).
        sample: which of the band's samples lies on this mesh.
        on_cells: whether the values belong to the cells. By default only if their number says so.
    """
    import meshio

    if Path(path).suffix != ".vtu":
        raise ValueError(f"expected a file name that ends in .vtu, got {path}")
    names = "prediction", "center", "lower", "upper", "width"
    arrays = band if isinstance(band, dict) else {name: getattr(band, name) for name in names}
    arrays = {name: torch.as_tensor(values)[sample].numpy(force=True).T for name, values in arrays.items()}
    cells = [mesh.cells[block] for block in _domain(mesh)]
    cells = cells or [meshio.CellBlock("vertex", np.arange(len(mesh.points))[:, None])]  # else none is drawn
    ends, shape = np.cumsum([len(block) for block in cells]), next(iter(arrays.values())).shape
    on_cells = shape[0] != len(mesh.points) if on_cells is None else on_cells
    if shape[:-1] != (ends[-1] if on_cells else len(mesh.points),):
        raise ValueError(
            f"a sample shaped {shape[::-1]} does not fit a mesh of {len(mesh.points)} points and "
            f"{ends[-1]} cells"
        )
    points = np.pad(mesh.points, [(0, 0), (0, 3 - mesh.points.shape[1])])
    by_block = {name: np.split(values, ends[:-1]) for name, values in arrays.items()}
    result = (
        meshio.Mesh(points, cells, cell_data=by_block) if on_cells else meshio.Mesh(points, cells, arrays)
    )
    with writing(path), replacing(path) as partial:
        meshio.vtu.write(partial, result, compression=None, header_type="UInt64")
        with partial.open("ab") as file:
            file.write(f"<!-- {VERSION_NOTE} {VERSION} -->\n".encode())


def _keys(texts: str | Sequence[str], names: set[str]) -> list[tuple[str, str]]:
    """Each channel's name and its array's, from texts such as "points,k=conductivity"."""
    whole = map(composed, [texts] if isinstance(texts, str) else texts)
    items = [
        item for text in whole for item in ([text] if text in names else map(str.strip, text.split(",")))
    ]
    return [(item, item) if item in names else (item.split("=")[0], item.split("=")[-1]) for item in items]


def _domain(mesh: Any) -> list[int]:
    """The blocks of cells of the highest dimension. The others mark boundaries."""
    highest = max((block.dim for block in mesh.cells), default=0)
    return [index for index, block in enumerate(mesh.cells) if block.dim == highest > 0]


def _weights(mesh: Any, on_cells: bool) -> Values:
    """Each cell's size, or each point's equal share of the cells around it. Without cells, ones."""
    blocks = [mesh.cells[index] for index in _domain(mesh)]
    if not blocks:
        return np.ones(len(mesh.points))
    sizes = [_sizes(np.asarray(mesh.points, np.float64), block) for block in blocks]
    if on_cells:
        return np.concatenate(sizes)
    weights = np.zeros(len(mesh.points))
    for block, size in zip(blocks, sizes, strict=True):
        nodes = block.data.shape[1]
        weights += np.bincount(
            block.data.ravel().astype(np.intp), np.repeat(size / nodes, nodes), len(weights)
        )
    return weights


def _sizes(points: Values, block: Any) -> Values:
    """Lengths, areas or volumes, in a space of any dimension: by the Gram determinant of simplices' edges."""
    kind = block.type.rstrip("0123456789")
    if kind == "polygon":
        simplices = [[0, corner, corner + 1] for corner in range(1, block.data.shape[1] - 1)]
    elif kind in _SIMPLICES:
        simplices = [[*map(int, corners)] for corners in _SIMPLICES[kind]]
    else:
        raise NotImplementedError(f"the size of a {block.type} cell is not known: triangulate the mesh")
    total = np.zeros(len(block))
    for first, *others in simplices:
        edges = points[block.data[:, others]] - points[block.data[:, [first]]]
        total += np.sqrt(np.abs(np.linalg.det(edges @ edges.swapaxes(1, 2))))
    return total / math.factorial(block.dim)
