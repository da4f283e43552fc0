"""Quantities, one-sided bands, groups, masks, meshes, validation and plots, on the command line."""

import h5py
import meshio
import numpy as np
import pytest
import torch
import xarray
from matplotlib.image import imread

import picp_fast as pf
from tests.cli.support import picp, picp_json
from tests.io.support import hdf5, read_image, save_xarray, triangles

pytestmark = pytest.mark.filterwarnings("ignore:too few samples to tune")
SMALL = "--width", 4, "--layers", 1, "--device", "cpu"
CODE = """
import torch
def peak(x, u): return u.flatten(2).amax(2)
def regime(x): return (x[:, 0, 0, 0] > x[:, 0, -1, -1]).long()
def absolute(prediction, y): return (prediction - y).abs().mean()
def pointwise(): return torch.nn.Conv1d(3, 1, 1)
def split(mesh, x): return {"place": x[:2], "k": x[2:]}
def product(x): return x["k"] * x["place"][:, :1]
"""


@pytest.fixture
def code(tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    exec(CODE, names := {})
    return names | {"at": f"{tmp_path / 'code.py'}:{{}}".format}


def stored(path, *names):
    with h5py.File(path) as file:
        return [file[name][:] for name in names]


def test_an_upper_bound_on_a_quantity_in_each_group(job, tmp_path, code):
    functions = "--quantity", code["at"]("peak"), "--groups", code["at"]("regime")
    options = "--fields", "40:140", "--method", "standard", "--side", "upper", "--out", tmp_path / "c"
    picp_json("calibrate", job.data, "--model", job.model, *functions, *options)
    predictor = pf.ConformalPredictor(
        pf.Surrogate.load(job.model),
        method="standard",
        quantity=code["peak"],
        side="upper",
        groups=code["regime"],
    )
    band = predictor.calibrate(job.x[40:140], job.y[40:140]).predict(job.x[140:], 0.2)
    test, limit = (*job.test, "--calibration", tmp_path / "c", "--alpha", 0.2), band.upper.mean().item()
    assert "FILE.py:NAME" in picp("evaluate", *test).stderr
    shares = predictor.evaluate(job.x[140:], job.y[140:], alpha=0.2).group_coverage
    assert picp_json("evaluate", *test, *functions)["group_coverage"] == {
        str(g): s for g, s in shares.items()
    }
    picp_json("predict", *test, *functions, "--exceeds", limit, "--out", tmp_path / "b.h5")
    lower, upper, may_exceed = stored(tmp_path / "b.h5", "lower", "upper", "may_exceed")
    np.testing.assert_allclose(upper, band.upper, rtol=1e-5)
    assert (lower == -np.inf).all()
    assert np.array_equal(may_exceed, band.may_exceed(limit))


def test_land_is_masked_from_training_to_paraview(job, tmp_path):
    sea = torch.arange(64).view(8, 8) % 7 > 0
    arrays = {
        n: (("sample", "x", "y"), v[:, 0].where(sea, np.nan).numpy()) for n, v in [("k", job.x), ("p", job.y)]
    }
    path = save_xarray(tmp_path / "sea.nc", xarray.Dataset(arrays), engine="h5netcdf")
    data, model = (path, "--x", "k"), ("--model", tmp_path / "m")
    picp_json(
        "train",
        *data,
        "--y",
        "p",
        "--fields",
        ":20",
        *SMALL,
        "--epochs",
        1,
        "--log-input",
        0,
        "--out",
        model[1],
    )
    report = picp_json("calibrate", *data, "--y", "p", "--fields", "20:59", *model, "--out", tmp_path / "c")
    out = "--out", tmp_path / "b.h5", "--vtk", tmp_path
    picp_json("predict", *data, "--fields", "20:59", *model, "--calibration", tmp_path / "c", *out)
    (prediction,) = stored(tmp_path / "b.h5", "prediction")
    assert (np.isnan(prediction) == ~sea.numpy()).all()
    in_python = pf.Surrogate.load(model[1])(job.x[20:59].where(sea, np.nan)).detach()
    np.testing.assert_allclose(prediction[..., sea], in_python[..., sea], atol=1e-5)
    errors = np.sort(np.abs(prediction - job.y[20:59].numpy())[..., sea].ravel())
    assert report["q"][0][0] == pytest.approx(errors[36 * sea.sum() - 1])  # 0.9 · (39 + 1) samples' points
    assert (np.isnan(read_image(tmp_path / "field_000020.vti")[2]["width"][..., 0, 0]) == ~sea.numpy()).all()
    assert picp("plot", tmp_path / "b.h5", "--out", tmp_path / "sea.png").exit_code == 0


def test_meshes_from_training_to_paraview(tmp_path, code):
    (folder := tmp_path / "meshes").mkdir()
    meshes = [triangles(3 + number % 3, seed=number) for number in range(36)]
    for number, mesh in enumerate(meshes):
        meshio.write(folder / f"{number}.vtu", mesh)
    data, weights = (folder, "--x", "points,k", "--device", "cpu"), tmp_path / "w"
    train = "train", *data, "--y", "u", "--fields", ":6", "--epochs", 1, "--out", weights
    assert "an FNO needs a grid" in picp(*train).stderr
    picp_json(*train, "--model", code["at"]("pointwise"))
    for model in (
        ("--model", code["at"]("pointwise"), "--weights", weights),
        ("--model", code["at"]("product"), "--inputs", code["at"]("split")),
    ):
        report = picp_json(
            "calibrate", *data, "--y", "u", "--fields", "6:33", *model, "--out", tmp_path / "c"
        )
        out = "--out", tmp_path / "b.h5", "--vtk", tmp_path / "vtk"
        picp_json("predict", *data, "--fields", "33:", *model, "--calibration", tmp_path / "c", *out)
    written, mesh = meshio.read(tmp_path / "vtk" / "field_000035.vtu"), meshes[35]
    upper = mesh.point_data["k"] * mesh.points[:, 0] + report["q"][0][0]
    np.testing.assert_allclose(written.point_data["upper"][:, 0], upper, rtol=1e-5)
    np.testing.assert_allclose(stored(tmp_path / "b.h5", "samples/000035/upper")[0][0], upper, rtol=1e-5)
    assert 0.13 < report["q"][0][0] < 0.25  # the noise's 90% point is 0.164
    assert picp("plot", tmp_path / "b.h5", "--sample", 35, "--out", tmp_path / "mesh.png").exit_code == 0


def test_mixed_resolutions(job, tmp_path):
    for name, rows, step in ("a", slice(40, 60), 1), ("b", slice(60, 80), 2):
        fine = (values[rows].repeat_interleave(step, 2) for values in (job.x, job.y))
        hdf5(tmp_path / f"{name}.hdf5", dict(zip(("nu", "tensor"), fine, strict=True)))
    data = tmp_path / "a.hdf5", tmp_path / "b.hdf5", "--axes", "ncxy", "--model", job.model
    picp_json("calibrate", *data, "--out", tmp_path / "c")
    out = "--out", tmp_path / "b.h5", "--vtk", tmp_path
    picp_json("predict", *data, "--fields", "19:21", "--calibration", tmp_path / "c", *out)
    coarse, fine = stored(tmp_path / "b.h5", "samples/000019/prediction", "samples/000020/prediction")
    np.testing.assert_allclose(coarse, pf.Surrogate.load(job.model)(job.x[59:60]).detach()[0], atol=1e-6)
    assert fine.shape == (1, 16, 8)
    assert read_image(tmp_path / "field_000020.vti")[0]["Spacing"][:2] == [1 / 16, 1 / 8]


def test_validation_a_loss_and_physics_reach_training(job, tmp_path, code, monkeypatch):
    calls, train = [], pf.train
    monkeypatch.setattr(pf, "train", lambda *a, **options: calls.append(options) or train(*a, **options))
    command = "train", job.data, "--fields", ":20", *SMALL, "--epochs", 3, "--out", tmp_path / "m"
    assert "is among both" in picp(*command, "--validation", "10:30").stderr
    options = (
        "--loss",
        code["at"]("absolute"),
        "--physics",
        job.physics,
        "--physics-weight",
        0,
        "--patience",
        2,
    )
    report = picp_json(*command, "--validation", "20:30", *options)
    error = code["absolute"](pf.Surrogate.load(tmp_path / "m")(job.x[20:30]), job.y[20:30]).item()
    assert report["validation_losses"][report["best_epoch"] - 1] == pytest.approx(error, rel=1e-4)
    assert (calls[0]["patience"], type(calls[0]["physics"])) == (2, pf.Diffusion)


def test_inputs_on_a_coarser_grid(job, tmp_path):
    data = hdf5(tmp_path / "data.h5", {"x": job.x[:, 0, :6, :6], "y": job.y[:, 0]})
    picp_json("train", data, "--fields", ":20", *SMALL, "--epochs", 1, "--out", tmp_path / "m")
    picp_json("predict", data, "--x", "x", "--model", tmp_path / "m", "--out", tmp_path / "p.h5")
    assert stored(tmp_path / "p.h5", "prediction")[0].shape == (160, 1, 8, 8)


def test_a_chosen_sample_is_drawn(job, tmp_path):
    picp_json("predict", *job.test, "--out", bands := tmp_path / "b.h5")
    for sample in 140, 141:
        assert picp("plot", bands, "--sample", sample, "--out", tmp_path / f"{sample}.png").exit_code == 0
    assert np.abs(imread(tmp_path / "140.png") - imread(tmp_path / "141.png")).mean() > 1e-3
    out = "--out", tmp_path / "p.png"
    for arguments, message in [
        ((bands, "--sample", 3, *out), "holds the samples 140 to 159, but not 3"),
        ((bands, "--slice", "10", *out), "such as z=10"),
        ((bands, "--out", bands), "to end in .png"),
        ((job.data, *out), "is not a file from picp predict"),
    ]:
        assert message in picp("plot", *arguments).stderr
