"""Which axis of an array is which, where the file says: by named dimensions, or by a well-known layout."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from picp_fast.io.arrays import Array, Values

LETTERS = "ntcdxyz"  # samples, time steps, two of components, and the grid: the order in a batch
GRID = "xyz"
LEGEND = "n: samples, t: time, c: channels, x y z: the grid"

_DIMENSION_NAMES = {
    "n": "n|number|batch|ensemble|trajector(y|ies)|(sample|member|realization|run|case|simulation)s?",
    "t": r"n?t|(\w+_)?(time|step|timestep|frame|snapshot)s?",
    "c": "c|(channel|component|variable|var|feature|parameter|param)s?",
    "x": "n?x|lon|longitude",
    "y": "n?y|lat|latitude",
    "z": r"n?z|lev|plev|(\w+_)?level|depth|altitude",
}
_WELL_COMPONENTS = {"t0_fields": 0, "t1_fields": 1, "t2_fields": 2}
_PDEBENCH_INCOMPRESSIBLE = {"velocity": "ntxyc", "particles": "ntxyc", "force": "nxyc"}


def named_dimensions(dataset: Any, arrays: Mapping[str, Array]) -> Iterator[Array]:
    """The arrays of an xarray data set. A dimension is known by its CF `axis` attribute, or by its name."""
    letters = {}
    for name in dataset.dims:
        stated = str(dataset[name].attrs.get("axis")).lower() if name in arrays else ""
        usual = (axis for axis, names in _DIMENSION_NAMES.items() if re.fullmatch(names, name.lower()))
        letters[name] = stated if stated in tuple("txyz") else next(usual, "?")
    for array in arrays.values():
        axes = "".join(letters[name] for name in array.dimensions)
        axes = "".join(axis if axes.count(axis) == 1 else "?" for axis in axes)
        coordinates = {axis: arrays[name] for axis, name in enumerate(array.dimensions) if name in arrays}
        yield replace(array, axes=axes, coordinates=coordinates)


def is_the_well(file: Any) -> bool:
    """Whether an open HDF5 file is in the format of The Well."""
    return "n_spatial_dims" in file.attrs and "dimensions" in file


def the_well(file: Any, arrays: Mapping[str, Array]) -> Iterator[Array]:
    """(trajectory, time, *grid, *components). Attributes say which of the first three a field varies over."""
    names = [n.decode() if isinstance(n, bytes) else n for n in file["dimensions"].attrs["spatial_dims"]]
    coordinates = {axis: arrays[f"dimensions/{name}"] for axis, name in zip(GRID, names, strict=False)}
    for name, array in arrays.items():
        group = name.partition("/")[0]
        if group != "scalars" and group not in _WELL_COMPONENTS:
            continue
        attributes = file[name].attrs
        axes = "n" * bool(attributes["sample_varying"]) + "t" * bool(attributes["time_varying"])
        if group != "scalars":
            grid = "".join(coordinates)
            if len(array.shape) < len(axes + grid) + _WELL_COMPONENTS[group]:
                # An axis that the field does not vary over may be left out, or have one point.
                grid = "".join(a for a, varies in zip(grid, attributes["dim_varying"], strict=True) if varies)
            axes += grid
        yield _with_axes(array, (axes + "cd")[: len(array.shape)], coordinates)


def pdebench(arrays: Mapping[str, Array]) -> Iterator[Array]:
    """PDEBench's four layouts. An array of any other file comes back as it is."""
    is_incompressible = arrays.keys() >= {*_PDEBENCH_INCOMPRESSIBLE, "t"}
    shared = {a: arrays[f"{a}-coordinate"] for a in GRID if f"{a}-coordinate" in arrays}
    # A file with a single run has no axis of samples. Its t-coordinate may hold one time more than was saved.
    deepest = max((array.shape for array in arrays.values()), key=len, default=())
    times = arrays["t-coordinate"].shape if "t-coordinate" in arrays else ()
    is_one_run = len(deepest) == len(shared) + 1 and times in [(deepest[0],), (deepest[0] + 1,)]
    for name, array in arrays.items():
        group, _, key = name.rpartition("/")
        coordinates, layouts = shared, ["t{}"] if is_one_run else ["n{}", "nt{}"]
        if key == "data":  # a group for each trajectory
            coordinates = {a: arrays[f"{group}/grid/{a}"] for a in GRID if f"{group}/grid/{a}" in arrays}
            layouts = ["t{}c"] if f"{group}/grid/t" in arrays else []
        layouts = [layout.format("".join(coordinates)) for layout in layouts if coordinates]
        if is_incompressible and name in _PDEBENCH_INCOMPRESSIBLE:
            layouts = [_PDEBENCH_INCOMPRESSIBLE[name]]
        for axes in layouts:
            if len(axes) == len(array.shape) and all(
                points.shape == (array.shape[axes.index(axis)],) for axis, points in coordinates.items()
            ):
                array = _with_axes(array, axes, coordinates)
        yield array


def _with_axes(array: Array, axes: str, lines: Mapping[str, Array]) -> Array:
    return replace(array, axes=axes, coordinates={axes.index(a): lines[a] for a in lines if a in axes})


def even_spacing(line: Values, demand: str, axis: str) -> float:
    """The distance between points that lie evenly, to 5% of it. `demand` begins the error if they do not."""
    spacing = (float(line[-1]) - float(line[0])) / (len(line) - 1) if len(line) > 1 else 1.0
    if not np.abs(line - (float(line[0]) + spacing * np.arange(len(line)))).max() < 0.05 * abs(spacing):
        raise ValueError(f"{demand} the points along {axis} are uneven")
    return spacing
