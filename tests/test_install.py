"""What the package needs of a machine, and what it does without the kernels. See also `tests/install.sh`."""

import ast
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import picp_fast as pf
from picp_fast.ops import memory, native

ROOT = Path(__file__).parents[1]
# The Unix-only names of other modules, such as os.pread, are left to mypy, which checks as if on Windows.
UNIX_MODULES = {
    "curses",
    "fcntl",
    "grp",
    "posix",
    "pty",
    "pwd",
    "readline",
    "resource",
    "syslog",
    "termios",
    "tty",
}
UNIX_FOLDERS = "/dev/", "/proc/", "/sys/", "/tmp", "/var/"


def unix_only(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)) if (
                name.split(".")[0] in UNIX_MODULES
            ):
                yield name
            case ast.Constant(str(text)) if text.startswith(UNIX_FOLDERS) or text in ("fork", "forkserver"):
                yield text


def test_the_search_for_unix_finds_it():
    source = "import os, fcntl\nfrom resource import getrusage\nopen('/proc/self/statm')\nget_context('fork')"
    assert set(unix_only(source)) == {"fcntl", "resource", "/proc/self/statm", "fork"}


def test_nothing_needs_unix():
    found = {
        (path.name, name)
        for path in ROOT.glob("picp_fast*/**/*.py")
        for name in unix_only(path.read_text(encoding="utf-8"))
    }
    assert found == {("host.py", "/var/tmp")}  # which is used on Linux alone


def test_only_the_runtime_folder_includes_headers_of_the_operating_system():
    includes = {
        line.split()[1]
        for path in ROOT.glob("csrc/**/*")
        if path.suffix in (".h", ".cpp") and path.parent.name != "runtime"
        for line in path.read_text(encoding="utf-8").splitlines()
        if line.startswith("#include <") and ".h>" in line and "<nanobind/" not in line
    }
    assert includes <= {"<immintrin.h>", "<arm_neon.h>"}


def test_the_tests_have_kernels_to_test():
    assert native.available(), "the install found no compiler: see docs/how-to/install.md"


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files")
def test_the_kernels_link_to_neither_openmp_nor_torch():
    for name in pf.ops.instruction_sets():
        needed = subprocess.check_output(["ldd", native._load(name).__file__], text=True).split()
        libraries = [word for word in needed if word.startswith("lib")]
        assert libraries
        assert not [word for word in libraries if "omp" in word or "torch" in word]


@pytest.fixture
def reloaded():
    """The kernels are looked for anew, in the test and after it."""
    caches = native.instruction_sets, native._load, native._warn_once
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def test_without_kernels_the_package_says_so_once(reloaded, monkeypatch):
    model, x = pf.FNO(1, 1, (4, 4), 8), torch.randn(16, 1, 32, 32)
    expected = model(x)
    native.instruction_sets.cache_clear()
    monkeypatch.setattr(native, "_INSTALLED", False)
    monkeypatch.setattr(native, "_load", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = model(x), model(x)
        memory.release_memory()
    assert ["portable path" in str(warning.message) for warning in caught] == [True]
    torch.testing.assert_close(outputs, (expected, expected))


def test_kernels_that_do_not_load_are_an_error(reloaded, monkeypatch):
    for name in "baseline", "avx2", "avx512":
        monkeypatch.setitem(sys.modules, f"picp_fast_kernels.{name}", None)  # which makes its import fail
    with pytest.raises(ImportError, match="kernels did not load"):
        pf.SpectralConv(1, 1, (4,))(torch.ones(1, 1, 16))
