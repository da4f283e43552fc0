"""Bands on triangle meshes of differing size, from the solver to ParaView: python examples/meshes.py FOLDER

A plate with a round hole is heated at one spot, and all its edges are held at zero: -Δu = source.
Each sample has its own hole, spot and mesh. It needs scikit-fem.
"""

import sys
from pathlib import Path

import meshio
import numpy as np
import skfem
import torch
from scipy.spatial import Delaunay
from skfem.models import laplace, unit_load
from torch import nn

import picp_fast as pf
from picp_fast.io import write_mesh


def solved_plate(random):
    """One run of the solver."""
    center, radius, cells = random.uniform(0.4, 0.6, 2), random.uniform(0.1, 0.2), random.integers(14, 24)
    angles = np.linspace(0, 2 * np.pi, round(8 * radius * cells), endpoint=False)
    rim = center + radius * np.stack([np.cos(angles), np.sin(angles)], 1)
    grid = np.mgrid[: cells + 1, : cells + 1].reshape(2, -1).T / cells
    grid += random.uniform(-0.2, 0.2, grid.shape) / cells * (grid % 1 > 0)
    points = np.concatenate([rim, grid[np.linalg.norm(grid - center, axis=1) > radius + 0.5 / cells]])
    triangles = Delaunay(points).simplices
    triangles = triangles[(triangles >= len(rim)).any(1)]  # the others lie in the hole

    basis = skfem.Basis(skfem.MeshTri(points.T.copy(), triangles.T.copy()), skfem.ElementTriP1())
    source = 100 * np.exp(-((points - random.uniform(0.2, 0.8, 2)) ** 2).sum(1) / 0.1)
    edge = basis.mesh.boundary_nodes()
    system = skfem.condense(laplace.assemble(basis), unit_load.assemble(basis) * source, D=edge)
    arrays = {
        "source": source,
        "to_side": np.minimum(points, 1 - points).min(1),
        "to_hole": np.linalg.norm(points - center, axis=1) - radius,
        "inside": np.isin(np.arange(len(points)), edge, invert=True) * 1.0,
        "temperature": skfem.solve(*system),
    }
    return meshio.Mesh(np.pad(points, [(0, 0), (0, 1)]), [("triangle", triangles)], arrays)


def with_triangles(mesh, features):
    """The input of one sample, for the model and the residual."""
    return {"features": features, "triangles": torch.from_numpy(mesh.cells_dict["triangle"]).long()}


class PointNet(nn.Module):
    """Each point sees its own features, and a mean over all points. So any number of points will do."""

    def __init__(self, width=48):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(6, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.decode = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, 1))
        self.register_buffer("scales", torch.tensor([4, 4, 0.04, 10, 10, 1]))

    def forward(self, x):
        own = self.encode(x["features"].mT * self.scales - 1)
        return self.decode(torch.cat([own, own.mean(1, keepdim=True).expand_as(own)], 2)).mT


def residual(x, u):
    """source + Δu at each point inside, by linear finite elements. On the edges it is zero."""
    points, source, inside = x["features"][:, :2], x["features"][:, 2:3], x["features"][:, 5:]
    corners = x["triangles"].mT.flatten(1)[:, None]

    def at_corners(values):  # (samples, channels, 3, triangles)
        return values.gather(2, corners.expand(-1, values.shape[1], -1)).unflatten(2, (3, -1))

    def summed(values):  # over the triangles around each point
        return torch.zeros_like(u).scatter_add(2, corners, values.flatten(2))

    sides = at_corners(points).roll(1, 2) - at_corners(points).roll(-1, 2)  # opposite each corner
    areas = (sides[:, :1, :1] * sides[:, 1:, 1:2] - sides[:, 1:, :1] * sides[:, :1, 1:2]).abs() / 2
    fluxes = (sides * (sides * at_corners(u)).sum(2, keepdim=True)).sum(1, keepdim=True) / (4 * areas)
    return inside * (source - summed(fluxes) / summed(areas.expand_as(fluxes) / 3))


def main(folder, counts=(200, 40, 200, 100), epochs=30):
    """`counts` are the meshes for training, validation, calibration and the test."""
    random = np.random.default_rng(0)
    (folder / "solutions").mkdir(parents=True, exist_ok=True)
    for index in range(sum(counts)):
        solved_plate(random).write(folder / "solutions" / f"{index:04}.vtu")

    names = {"x": "points,source,to_side,to_hole,inside", "y": "temperature"}
    training, validation, calibration, test = (
        pf.MeshFiles(folder / "solutions", **names, fields=slice(stop - count, stop), inputs=with_triangles)
        for count, stop in zip(counts, np.cumsum(counts), strict=True)
    )
    torch.manual_seed(0)
    settings = {"epochs": epochs, "patience": 10, "batch_size": 4, "learning_rate": 1e-2}
    surrogate = pf.train(PointNet(), training, validation=validation, **settings)
    print(f"relative L2 error in validation: {min(surrogate.history.validation_losses):.1%}")

    results = {}
    for method in "standard", "auto":
        predictor = pf.ConformalPredictor(surrogate, physics=residual, alpha=0.1, method=method)
        metrics = results[method] = predictor.calibrate(calibration).evaluate(test)
        print(f"{method}: covers {metrics.coverage:.1%} of the area, mean width {metrics.mean_width:.3f}")

    sample, mesh = test[:1], test.mesh(0)
    band = predictor.predict(sample["x"])
    write_mesh(folder / "band.vtu", mesh, band)
    figure = band.plot(
        sample["y"], points=mesh.points, triangles=mesh.cells_dict["triangle"], output_names=["temperature"]
    )
    figure.savefig(folder / "band.png")
    return results


if __name__ == "__main__":
    main(Path(sys.argv[1]))
