"""Masked domains, grids that differ among samples, and inputs on a coarser grid."""

import numpy as np
import pytest
import xarray

import picp_fast as pf
from tests.io.support import assert_holds, fields, hdf5, save_xarray

X, Y = fields()
LAND = np.arange(30).reshape(6, 5) % 7 == 0
AXES = "sample", "channel", "x", "y"


@pytest.mark.parametrize("encoding", [{}, {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -999}])
def test_values_that_a_file_marks_as_missing_become_the_mask(tmp_path, encoding):
    x, y = X.copy(), np.where(LAND, np.nan, Y)
    x[3, 1, 0, 1] = np.nan
    dataset = xarray.Dataset({"k": (AXES, x), "p": (("sample", "x", "y"), y[:, 0])})
    path = save_xarray(
        tmp_path / "sea.nc", dataset, engine="h5netcdf", encoding={"k": encoding, "p": encoding}
    )
    data = pf.FieldFiles(path, "k", "p")
    batch, mask = data[:], ~np.isnan(y) & ~np.isnan(x).any(1, keepdims=True)
    assert np.array_equal(batch["mask"], mask)
    for name, stored in ("x", x), ("y", y):
        filled = np.where(np.isnan(stored), np.nanmean(stored, (2, 3), keepdims=True), stored)
        np.testing.assert_allclose(batch[name], filled, rtol=1e-6)
    assert np.array_equal(data[3]["mask"], mask[3])
    assert "with missing values masked" in str(data)
    assert np.array_equal(pf.FieldFiles(path, "p", outputs=False)[0]["mask"][0], ~LAND)
    with pytest.raises(ValueError, match=r"sample 0 of 'p' .* give --mask-missing"):
        pf.FieldFiles(path, "k", "p", mask_missing=False)[0]


def test_a_plain_nan_is_masked_only_when_asked_and_a_whole_channel_never(tmp_path):
    y = np.where(LAND, np.nan, Y)
    y[4], y[5, 0, 0, 1] = np.nan, np.inf
    path = hdf5(tmp_path / "sea.h5", {"x": X, "y": y})
    with pytest.raises(ValueError, match=r"sample 0 of 'y' .* holds NaN"):
        pf.FieldFiles(path)[0]
    data = pf.FieldFiles(path, mask_missing=True)
    assert np.array_equal(data[0]["mask"][0], ~LAND)
    for index, found in (4, "NaN$"), (5, "an infinity$"):
        with pytest.raises(ValueError, match=f"sample {index} of 'y' .* holds {found}"):
            data[index]


def test_files_on_grids_of_their_own(tmp_path):
    shards = fields(2, (6, 5)), fields(3, (12, 10))
    for number, (x, y) in enumerate(shards):
        lines = {f"{axis}-coordinate": np.arange(size) for axis, size in zip("xy", y.shape[2:], strict=True)}
        hdf5(tmp_path / f"{number}.h5", {"k": x[:, 0], "nu": x[:, 1, 0, 0], "p": y[:, 0], **lines})
    data = pf.FieldFiles(tmp_path, "k,nu", "p", axes="nu=n")
    assert data.shapes == ((2, None, None), (1, None, None))
    expected = [
        (x[0], np.full_like(x[0], x[1, 0, 0]), y[0]) for shard in shards for x, y in zip(*shard, strict=True)
    ]
    for (x, y), channels in zip(data.__getitems__(range(5)), expected, strict=True):
        assert np.array_equal([*x, *y], channels)
    assert data[2:][0].shape == (3, 2, 12, 10)
    assert [len(line) for line in data.coordinates_on((12, 10))] == [12, 10]


def test_inputs_on_a_coarser_grid(tmp_path):
    y = fields(7, (12, 10))[1]
    assert_holds(pf.FieldFiles(hdf5(tmp_path / "data.h5", {"x": X, "y": y[:, 0]})), X, y)
    with pytest.raises(ValueError, match="on one grid"):
        pf.FieldFiles(hdf5(tmp_path / "data.h5", {"x": y, "y": X}))
