"""A pytest plugin that runs the tests on another build of the C++: `make test-sanitizers` and its kin."""

import math
import sys
from functools import cache
from types import SimpleNamespace

import pytest

from picp_fast.ops import memory, native
from tests import emulated

_NOT_KERNELS = {"lend", "release", "use_threads"}  # they serve this process's tensors and threads


def pytest_addoption(parser):
    parser.addoption("--kernels", required=True, help="the folder with the extension modules")
    parser.addoption("--emulator", help="the command of the Python that runs the baseline module")


def pytest_configure(config):
    folder, emulator = config.getoption("--kernels"), config.getoption("--emulator")
    memory._SMALLEST_POOLED = math.inf  # a sanitizer knows the bounds of malloc's blocks, not of the pool's
    if emulator:
        native._load = cache(lambda name: emulated.Library(emulator, folder, name))
    else:
        sys.modules["picp_fast_kernels"] = SimpleNamespace(__path__=[folder], __spec__=None)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if "triton" not in item.name]


@pytest.fixture(scope="session", autouse=True)
def _every_kernel_runs(request):
    yield
    if request.config.getoption("--emulator") and not request.session.testsfailed:
        assert native.instruction_sets() == ("baseline",)
        missed = native._load("baseline").never_called - _NOT_KERNELS
        assert not missed, f"no test ran these kernels: {sorted(missed)}"
