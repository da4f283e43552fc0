"""The surfaces that values are painted on: a plane of a grid, a triangle mesh, or a point cloud."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.tri import Triangulation
from mpl_toolkits.mplot3d.art3d import Poly3DCollection  # type: ignore[import-untyped]

from picp_fast.plots.sample import Array, Values, as_array, finite

_HATCHED: dict[str, Any] = {"levels": [0.5, 2], "colors": "none", "hatches": ["////"]}


class Domain(Protocol):
    """`aspect` is a panel's height over its width, and `marks` says how `mark` shows points."""

    @property
    def aspect(self) -> float: ...
    @property
    def projection(self) -> str | None: ...
    @property
    def marks(self) -> str: ...

    def paint(self, axes: Axes, values: Array, colors: str, norm: Normalize) -> ScalarMappable: ...
    def mark(self, axes: Axes, where: Array) -> None: ...


@dataclass(frozen=True)
class Plane:
    """Values on a 2D grid, drawn with their first axis across, or with it upward if it is time."""

    aspect: float
    labels: tuple[str, str]
    is_space_time: bool = False
    projection = None
    marks = "hatched"

    def paint(self, axes: Axes, values: Array, colors: str, norm: Normalize) -> ScalarMappable:
        axes.set(xticks=[], yticks=[], xlabel=self.labels[0], ylabel=self.labels[1], box_aspect=self.aspect)
        return axes.imshow(self._image(values), cmap=colors, norm=norm, origin="lower", aspect="auto")

    def mark(self, axes: Axes, where: Array) -> None:
        if min(where.shape) > 1:
            axes.contourf(self._image(where).astype(np.float32), **_HATCHED)

    def contour(self, axes: Axes, values: Array, norm: Normalize) -> None:
        if min(values.shape) > 1 and np.ptp(finite(values)):
            levels = np.unique(np.linspace(norm.vmin or 0, norm.vmax or 0, 11)[1:-1])
            axes.contour(self._image(values), levels, colors="white", linewidths=0.6)

    def _image(self, values: Array) -> Array:
        return values if self.is_space_time else values.T


@dataclass(frozen=True)
class Points:
    """Values at `points`, (2 or 3, points). They fill the `triangles`, (triangles, 3), if there are any."""

    points: Array
    triangles: Array | None = None
    labels: str = "xyz"
    marks = "dots"

    @property
    def aspect(self) -> float:
        width, height, *depth = np.ptp(self.points, axis=1)
        return 1.0 if depth or not width else float(height / width)

    @property
    def projection(self) -> str | None:
        return "3d" if len(self.points) == 3 else None

    def paint(self, axes: Axes, values: Array, colors: str, norm: Normalize) -> ScalarMappable:
        style: dict[str, Any] = {"cmap": colors, "norm": norm, "rasterized": True}
        painted: ScalarMappable
        if self.triangles is None:
            painted = self._scatter(axes, np.isfinite(values), 1, c=values[np.isfinite(values)], **style)
        elif self.projection:
            painted = Poly3DCollection(
                self.points.T[self.triangles],
                array=values[self.triangles].mean(1),
                antialiased=False,
                **style,
            )
            axes.add_collection3d(painted)  # type: ignore[attr-defined]
        else:
            is_hidden = ~np.isfinite(values)[self.triangles].all(1)
            mesh = Triangulation(self.points[0], self.points[1], self.triangles, is_hidden)
            painted = axes.tripcolor(mesh, values, shading="gouraud", **style)
        axes.set(**{f"{'xyz'[axis]}label": self.labels[axis] for axis in range(len(self.points))})
        axes.set_aspect("equal")
        axes.locator_params(nbins=4)
        return painted

    def mark(self, axes: Axes, where: Array) -> None:
        axes.computed_zorder = False  # type: ignore[attr-defined]  # in 3D, the values would hide the dots
        self._scatter(axes, where, 0.12, color="black", rasterized=True, zorder=3)

    def _scatter(self, axes: Axes, where: Array, share: float, **style: Any) -> ScalarMappable:
        """Each dot gets that `share` of the area that a point has to itself."""
        area = share * np.clip(3e4 / self.points.shape[1], 0.5, 60)
        return axes.scatter(*self.points[:, where], s=area, linewidths=0, **style)  # type: ignore[misc]


def checked_points(points: Values, count: int) -> Array:
    """Coordinates as (dimensions, points), from that shape or its transpose."""
    given = as_array(points)
    given = given[None] if given.ndim == 1 else given
    for coordinates in given, given.T:
        if coordinates.shape in ((1, count), (2, count), (3, count)):
            if not np.isfinite(coordinates).all():
                raise ValueError("points must be finite")
            is_flat = len(coordinates) == 3 and not np.ptp(coordinates[2])  # as mesh files store a 2D mesh
            return coordinates[:2] if is_flat else coordinates
    raise ValueError(
        f"points must hold 1 to 3 coordinates for each of the sample's {count} points, got {given.shape}"
    )


def checked_triangles(triangles: Values, count: int) -> Array:
    """Corners as (triangles, 3), from that shape or its transpose."""
    given = np.asarray(triangles if isinstance(triangles, np.ndarray | list) else triangles.cpu())
    if given.ndim != 2 or 3 not in given.shape or not given.size or given.dtype.kind not in "iu":
        raise ValueError(f"triangles must be integers shaped (triangles, 3), got {given.dtype} {given.shape}")
    if not 0 <= given.min() <= given.max() < count:
        raise ValueError(f"triangles must number the points from 0 to {count - 1}")
    return given if given.shape[1] == 3 else given.T
