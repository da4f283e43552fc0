import runpy
from pathlib import Path

import meshio
import numpy as np
import torch

import picp_fast as pf

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "meshes.py"))


def test_the_residual_vanishes_on_the_solvers_solution_and_is_the_source_at_zero(tmp_path):
    EXAMPLE["solved_plate"](np.random.default_rng(0)).write(tmp_path / "plate.vtu")
    names = "points,source,to_side,to_hole,inside", "temperature"
    sample = pf.MeshFiles(tmp_path, *names, inputs=EXAMPLE["with_triangles"], dtype=torch.float64)[:1]
    x, y = sample["x"], sample["y"]
    assert EXAMPLE["residual"](x, y).abs().max() < 1e-9
    assert torch.equal(EXAMPLE["residual"](x, 0 * y)[0, 0], x["features"][0, 2] * x["features"][0, 5])


def test_it_runs_from_the_solver_to_paraview(tmp_path):
    results = EXAMPLE["main"](tmp_path, counts=(8, 2, 76, 14), epochs=2)
    assert all(metrics.coverage > 0.8 for metrics in results.values())
    band, solution = (meshio.read(tmp_path / name) for name in ("band.vtu", "solutions/0086.vtu"))
    np.testing.assert_array_equal(band.cells_dict["triangle"], solution.cells_dict["triangle"])
    lower, upper = (band.point_data[name].ravel() for name in ("lower", "upper"))
    truth = solution.point_data["temperature"]
    assert ((lower <= truth) & (truth <= upper)).mean() > 0.5
    assert np.isfinite(upper - lower).all()
