"""A file's numbers mean what the file says: named axes, packed and missing values, and known layouts."""

import unicodedata

import h5py
import numpy as np
import pytest
import torch
import xarray
import zarr
from torch.utils.data import DataLoader

import picp_fast as pf
from tests.io.support import assert_holds, fields, hdf5, plain_zarr, save_xarray, through_xarray, write

X, Y = fields()
U = np.random.default_rng(0).random((3, 4, 2, 6, 5), "f4")
KINDS = {
    "three.nc": {"engine": "scipy"},
    "four.nc": {"engine": "h5netcdf"},
    "two.zarr": {"zarr_format": 2},
    "three.zarr": {"zarr_format": 3},
}
every_kind = pytest.mark.parametrize("name", KINDS)


def saved(folder, name, variables, coordinates=None, **options):
    return save_xarray(folder / name, xarray.Dataset(variables, coordinates), **KINDS[name], **options)


@every_kind
def test_named_dimensions_are_the_axes_in_any_order(tmp_path, name):
    lines = {"x": np.linspace(0, 1, 6), "y": np.linspace(2, 3, 5)}
    variables = {
        "velocity": (("sample", "time", "channel", "x", "y"), U),
        "turned": (("y", "time", "sample", "x"), U[:, :, 0].transpose(3, 1, 0, 2)),
        "viscosity": ("sample", U[:, 0, 0, 0, 0]),
    }
    path = saved(tmp_path, name, variables, lines)
    data = pf.FieldFiles(path, "velocity,viscosity[t=0]", "turned[time=1:]")
    viscosity = np.broadcast_to(U[:, :1, 0, :1, :1], (3, 1, 6, 5))
    assert_holds(data, np.hstack([U[:, 0], viscosity]), U[:, 1:, 0])
    np.testing.assert_equal(data.coordinates, list(lines.values()))
    loader = DataLoader(data, batch_size=3, num_workers=1, multiprocessing_context="fork")
    assert np.array_equal(next(iter(loader))[1], U[:, 1:, 0])


def test_a_reanalysis_by_its_cf_names(tmp_path):
    variables = {"wind": (("valid_time", "pressure_level", "latitude", "east"), U[0].transpose(0, 1, 3, 2))}
    lines = {"latitude": [60, 55, 50, 45, 40], "east": ("east", np.arange(6), {"axis": "X"})}
    path = saved(tmp_path, "four.nc", variables, lines)
    data = pf.FieldFiles(path, "wind[t=0,pressure_level=1]", "wind[t=1:,pressure_level=1]")
    assert_holds(data, U[:1, :1, 1], U[:1, 1:, 1])
    np.testing.assert_equal(data.coordinates, [np.arange(6), lines["latitude"]])
    assert_holds(pf.FieldFiles(path, axes="ncyx", outputs=False), U[0])
    as_stored = pf.FieldFiles(path, axes="ncxy", outputs=False)
    np.testing.assert_equal(as_stored.coordinates, [lines["latitude"], np.arange(6)])


def test_dimensions_of_unknown_names_are_guessed_only_as_far_as_the_others_allow(tmp_path):
    through_xarray(engine="scipy")(path := tmp_path / "plain.nc", {"x": X, "y": Y})
    assert_holds(pf.FieldFiles(path), X, Y)
    path = saved(tmp_path, "three.nc", {"u": (("month", "lat", "lon"), X[:, 0])})
    with pytest.raises(ValueError, match=r"along month, lat, lon.*--axes"):
        pf.FieldFiles(path, outputs=False)


def test_groups_plain_stores_and_folders_of_stores(tmp_path):
    dataset = xarray.Dataset({"k": (("run", "c", "x", "y"), X)})
    save_xarray(tmp_path / "a.nc", dataset, engine="h5netcdf", group="train")
    save_xarray(tmp_path / "a.zarr", dataset, group="train")
    zarr.save_array(tmp_path / "k.zarr", X)
    for name in "a.nc", "a.zarr", "k.zarr":
        assert_holds(pf.FieldFiles(tmp_path / name, "k", outputs=False), X)
    for number, rows in enumerate([slice(0, 3), slice(3, 7)]):
        plain_zarr(tmp_path / "shards" / f"{number}.zarr", {"x": X[rows], "y": Y[rows]})
    assert_holds(pf.FieldFiles(tmp_path / "shards"), X, Y)


@pytest.mark.parametrize("name", [*KINDS, "plain.h5"])
def test_packed_values_are_unpacked_and_missing_ones_are_refused_by_name(tmp_path, name):
    stored = np.full((3, 6, 5), 16333, "i2")
    stored[2, 1, 1] = -999
    packing = {"scale_factor": -0.001572704938045535, "add_offset": 26.96875}
    for mark in "_FillValue", "missing_value":
        (folder := tmp_path / mark).mkdir()
        if name in KINDS:
            variable = ("sample", "x", "y"), stored, packing | {mark: np.int16(-999)}
            path = saved(folder, name, {"u": variable})
        else:
            with h5py.File(path := hdf5(folder / name, {"u": stored}, compression="gzip"), "r+") as file:
                file["u"].attrs.update({key: [value] for key, value in (packing | {mark: -999}).items()})
        data = pf.FieldFiles(path, "u", outputs=False)
        torch.testing.assert_close(data[:2][0], torch.full((2, 1, 6, 5), 1.28176), rtol=1e-5, atol=0)
        with pytest.raises(ValueError, match=rf"sample 2 of 'u' in .*{name} holds a missing value .*-999"):
            data[:]


@pytest.mark.parametrize(
    ("dtype", "mark"), [("f4", 9.969209968386869e36), ("f8", 9.969209968386869e36), ("i2", -32767)]
)
def test_netcdfs_own_mark_for_values_that_were_never_written(tmp_path, dtype, mark):
    x = X.astype(dtype)
    x[4:] = mark
    data = pf.FieldFiles(saved(tmp_path, "three.nc", {"u": (("n", "c", "x", "y"), x)}), outputs=False)
    assert np.array_equal(data[:4][0], X[:4])
    with pytest.raises(ValueError, match=r"sample 4 of 'u' .* holds a missing value"):
        data[:]


@pytest.mark.parametrize("name", ["three.nc", "four.nc"])
def test_a_truncated_netcdf_file_is_named(tmp_path, name):
    path = saved(tmp_path, name, {"u": (("n", "c", "x", "y"), X)})
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{name}, which may be truncated"):
        pf.FieldFiles(path, outputs=False)[:]


@pytest.mark.parametrize("times", [41, 42])
def test_a_single_run_of_pdebench_is_one_sample(tmp_path, times):
    density = np.random.default_rng(0).random((41, 64), "f4")
    arrays = {"density": density, "x-coordinate": np.arange(64), "t-coordinate": np.arange(times)}
    data = pf.FieldFiles(hdf5(tmp_path / "sod.hdf5", arrays), "density[t=0]", "density[t=-1]")
    assert_holds(data, density[None, :1], density[None, -1:])


@pytest.mark.parametrize("cut", ["t=0", "z=0", "level=0"])
def test_a_cut_along_an_axis_that_is_not_there(tmp_path, cut):
    lines = {"x-coordinate": np.arange(6), "y-coordinate": np.arange(5), "t-coordinate": np.arange(10)}
    path = hdf5(tmp_path / "darcy.hdf5", {"nu": X[:, 0], "tensor": Y, **lines})
    with pytest.raises(ValueError, match=f"cannot cut 'nu' .* along {cut[:-2]}: its axes are nxy"):
        pf.FieldFiles(path, f"nu[{cut}]", "tensor")


@pytest.mark.parametrize("shape", [(7,), (7, 1), (7, 3), (7, 9)])
def test_inputs_that_are_numbers_fill_the_outputs_grid(tmp_path, shape):
    x, y = np.random.default_rng(0).random(shape, "f4"), fields(7, (12, 12))[1]
    path, spread = write(tmp_path, "plain.h5", x=x, y=y[:, 0]), x.reshape(7, -1, 1, 1) + 0 * y
    assert_holds(pf.FieldFiles(path), spread, y)
    assert_holds(pf.FieldFiles(path, axes=f"x={'nc'[: x.ndim]}"), spread, y)
    assert_holds(pf.FieldFiles(path, "x", outputs=False, grid=(12, 12)), spread)


def test_any_name_can_be_chosen(tmp_path):
    stored = unicodedata.normalize("NFD", "perméabilité")
    path = hdf5(tmp_path / "data.h5", {stored: X, "p, in Pa": Y, "k[c=1]": X + 1, "Re=100": Y + 1})
    for typed in stored, unicodedata.normalize("NFC", stored):
        assert_holds(pf.FieldFiles(path, typed, "p, in Pa"), X, Y)
    assert_holds(pf.FieldFiles(path, ["k[c=1]", "Re=100"], "p, in Pa[c=0]"), np.hstack([X, Y]) + 1, Y)


def test_uneven_points_do_not_go_with_an_equation(tmp_path):
    lines = {"x-coordinate": np.arange(6), "y-coordinate": np.cos(np.linspace(0, np.pi, 5))}
    data = pf.FieldFiles(hdf5(tmp_path / "darcy.hdf5", {"nu": X[:, 0], "tensor": Y, **lines}))
    data.check_for_calibration(needs_even_grid=False)
    with pytest.raises(ValueError, match=r"darcy.hdf5 the points along y are uneven"):
        data.check_for_calibration(needs_even_grid=True)


def names(folder, x, **arrays):
    return pf.FieldFiles(write(folder, "plain.npz", **arrays), x, outputs=False)


def test_channel_names_are_the_same_for_files_of_one_kind(tmp_path):
    expected = ("k", "v[0]", "v[1]"), ()
    assert names(tmp_path, "k,v", k=Y, v=X).channel_names == expected
    assert names(tmp_path, "k_train,test/v", **{"k_train": Y, "test/v": X}).channel_names == expected
    assert names(tmp_path, "k_*,v=w_*", k_1=Y, k_2=Y, w_1=X, w_2=X).channel_names == expected
    path = hdf5(tmp_path / "u.h5", {"u": U[:, :, 0]})
    for x, y in ("u[t=:2]", "u[t=2]"), ("u[t=1:3]", "u[t=3]"):
        assert pf.FieldFiles(path, x, y, axes="ntxy").channel_names == (("u", "u[t+1]"), ("u",))


@pytest.mark.parametrize(
    ("trained", "given"),
    [("k,drive", "drive,k"), ("k", "drive"), ("v[c=0]", "v[c=1]"), ("a/data,b/data", "b/data,a/data")],
)
def test_channels_in_the_wrong_place_are_refused(tmp_path, trained, given):
    arrays = {"k": Y, "drive": Y, "v": X, "a/data": Y, "b/data": Y}
    expected = names(tmp_path, trained, **arrays).channel_names
    names(tmp_path, trained, **arrays).check_channel_names(expected)
    with pytest.raises(ValueError, match=r"channel 0 of x is .* where the model or its calibration had"):
        names(tmp_path, given, **arrays).check_channel_names(expected)


def test_a_file_with_other_names_is_taken_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="'kappa' is taken for the channel 'k' of x"):
        names(tmp_path, "kappa", kappa=Y).check_channel_names([["k"], ["p"]])
