import errno
import os
import shutil

import pytest
import torch

from picp_fast._utils.files import Format, replacing, write_atomically
from picp_fast._utils.hashes import fingerprint

FORMAT = Format("sample", version=2)


def test_strided_tensors_and_the_header_come_back(tmp_path):
    tensors = {"columns": torch.randn(3, 4).T, "scalar": torch.tensor(7), "empty": torch.empty(0)}
    FORMAT.write(tmp_path / "file", tensors, {"name": "α"})
    loaded, header = FORMAT.read(tmp_path / "file")
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert header == {"name": "α"}


def test_earlier_versions_open_and_later_ones_do_not(tmp_path):
    Format("sample", 1).write(tmp_path / "old", {}, {"age": "old"})
    Format("sample", 3).write(tmp_path / "new", {}, {})
    assert FORMAT.read(tmp_path / "old") == ({}, {"age": "old"})
    with pytest.raises(ValueError, match="version 3, and this release reads up to 2"):
        FORMAT.read(tmp_path / "new")


def test_other_files_are_named(tmp_path):
    Format("other", 1).write(tmp_path / "other", {}, {})
    torch.save({}, tmp_path / "pickle")
    with pytest.raises(ValueError, match="other is not a sample: its format is 'other'"):
        FORMAT.read(tmp_path / "other")
    with pytest.raises(ValueError, match="pickle is damaged, or is not a sample"):
        FORMAT.read(tmp_path / "pickle")
    with pytest.raises(FileNotFoundError, match="missing"):
        FORMAT.read(tmp_path / "missing")
    with pytest.raises(IsADirectoryError):
        FORMAT.read(tmp_path)


@pytest.mark.parametrize("kept", [0, 4, 40, -1])
def test_a_truncated_file_is_named(tmp_path, kept):
    path = tmp_path / "file"
    FORMAT.write(path, {"values": torch.ones(100)}, {})
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="file is damaged"):
        FORMAT.read(path)


def test_a_full_disk_leaves_the_old_content_and_no_litter(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "results", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*results"):
        write_atomically(tmp_path / "results", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_killed_writers_file_is_removed_and_a_live_ones_is_not(tmp_path):
    with replacing(tmp_path / "results") as partial:
        partial.write_text("first")
        shutil.copytree(partial.parent, tmp_path / ".killed.partial")  # which holds no lock
        write_atomically(tmp_path / "results", b"second")
        assert {path.name for path in tmp_path.iterdir()} == {"results", partial.parent.name}
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]


def test_a_fingerprint_follows_values_and_shape_but_not_strides():
    values = torch.randn(3, 4)
    assert fingerprint(values.T.contiguous().T) == fingerprint(values)
    assert len({fingerprint(t) for t in (values, values.flip(0), values.view(4, 3), values.bfloat16())}) == 4
