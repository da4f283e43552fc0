"""Meshes in, and bands on meshes out."""

import meshio
import numpy as np
import pytest
import torch

import picp_fast as pf
from picp_fast.io import write_mesh
from picp_fast.io.writers import is_bands_file
from tests.io.support import triangles

CUBE = np.array(
    [[0, 0, 0], [2, 0, 0], [2, 3, 0], [0, 3, 0], [0, 0, 5], [2, 0, 5], [2, 3, 5], [0, 3, 5]], float
)


def test_a_folder_of_meshes_of_differing_size_in_several_formats(tmp_path):
    meshes = [triangles(size, seed=size) for size in (3, 4, 5, 6)]
    for mesh, name in zip(meshes, ("run2.vtu", "run10.vtk", "run11.msh", "run12.xdmf"), strict=True):
        meshio.write(tmp_path / name, mesh, "gmsh22" if name.endswith("msh") else None)
    data = pf.MeshFiles(tmp_path, "points,k", "u")
    assert data.channel_names == (("points[0]", "points[1]", "k"), ("u",))
    for item, mesh in zip(map(data.__getitem__, range(len(data))), meshes, strict=True):
        x = np.vstack([mesh.points.T[:2], mesh.point_data["k"]])
        np.testing.assert_allclose(item["x"], x, rtol=1e-6)
        np.testing.assert_allclose(item["y"][0], mesh.point_data["u"], rtol=1e-6)
        # These weights integrate a linear function exactly, over the unit square.
        assert (item["point_weights"] @ (1 + item["x"][0])).item() == pytest.approx(1.5)
    assert pf.MeshFiles(tmp_path, "k", fields="1:", outputs=False)[:1]["x"].shape == (1, 1, 16)
    with pytest.raises(ValueError, match="channel 0 of x is 'k'"):
        pf.MeshFiles(tmp_path, "k,points", "u").check_channel_names(data.channel_names)


@pytest.mark.parametrize(
    ("kind", "nodes", "size"),
    [
        ("line", [0, 6], 38**0.5),
        ("triangle", [0, 1, 7], 34**0.5),
        ("quad", [0, 1, 2, 3], 6),
        ("polygon", [0, 1, 2, 3], 6),
        ("tetra", [0, 1, 3, 4], 5),
        ("pyramid", [0, 1, 2, 3, 4], 10),
        ("wedge", [0, 1, 3, 4, 5, 7], 15),
        ("hexahedron", range(8), 30),
    ],
)
def test_cell_data_lie_at_the_centres_and_weigh_as_their_cells(tmp_path, kind, nodes, size):
    mesh = meshio.Mesh(CUBE, [("vertex", [[0]]), (kind, [list(nodes)])], cell_data={"p": [[9.0], [7.0]]})
    meshio.write(tmp_path / "cell.vtu", mesh)
    item = pf.MeshFiles(tmp_path, y="p")[0]
    assert (item["y"].tolist(), item["point_weights"].tolist()) == ([[7]], [pytest.approx(size)])
    np.testing.assert_allclose(item["x"][:, 0], CUBE[list(nodes)].mean(0), rtol=1e-6)


def test_inputs_of_the_users_own_form(tmp_path):
    meshio.write(tmp_path / "a.vtu", mesh := triangles(3))
    data = pf.MeshFiles(
        tmp_path, "k", "u", inputs=lambda m, x: {"k": x, "cells": torch.tensor(m.cells[0].data)}
    )
    assert np.array_equal(data[0]["x"]["cells"], mesh.cells[0].data)


@pytest.mark.parametrize("place", ["points", "cells", "a cloud"])
def test_a_band_on_its_mesh(tmp_path, place):
    mesh = triangles(4)
    mesh = meshio.Mesh(mesh.points[:, :2], [] if place == "a cloud" else mesh.cells)
    center = torch.rand(2, 3, 18 if place == "cells" else 16)
    write_mesh(path := tmp_path / "band.vtu", mesh, pf.Band(center, center, center - 1, center + 2), sample=1)
    read = meshio.read(path)
    arrays = {name: blocks[0] for name, blocks in read.cell_data.items()} | read.point_data
    assert np.array_equal(arrays["upper"].T, center[1] + 2)
    np.testing.assert_allclose(arrays["width"], 3, rtol=1e-6)
    assert (bool(read.cell_data), is_bands_file(path)) == (place == "cells", True)
    with pytest.raises(ValueError, match="does not fit a mesh of 16 points"):
        write_mesh(path, mesh, {"prediction": center[..., :5]})


def test_faulty_meshes_are_named(tmp_path):
    for number, change in enumerate([{}, {"u": np.full(9, np.nan)}, {"u": np.ones((9, 2))}]):
        (mesh := triangles(3)).point_data.update(change)
        meshio.write(tmp_path / f"{number}.vtu", mesh)
    (tmp_path / "3.vtu").write_bytes((tmp_path / "0.vtu").read_bytes()[:300])
    data = pf.MeshFiles(tmp_path, y="u")
    for index, message in (
        (1, "1.vtu holds NaN"),
        (2, "2.vtu has 2 components"),
        (3, "3.vtu, which may be trunc"),
    ):
        with pytest.raises(ValueError, match=message):
            data[index]
    with pytest.raises(ValueError, match=r"name the outputs with --y.*holds: k, points, u"):
        pf.MeshFiles(tmp_path)
    with pytest.raises(ValueError, match=r"0.vtu has no point data 'p': it has \['k', 'u'\]"):
        pf.MeshFiles(tmp_path, y="p")
