import importlib
import os
from collections import defaultdict
from contextlib import ExitStack
from itertools import cycle

import numpy
import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"

import picp_fast as pf  # noqa: E402
from picp_fast.ops import deferred, dispatch, memory, plans  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="run only the Triton tests, on the GPU, with no C++ build"
    )
    parser.addoption("--large", action="store_true", help="run only the tests that need much memory or time")
    parser.addoption("--every-case", action="store_true", help="run all cases of the tests marked sampled")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line(
        "markers", "large: needs minutes, or up to 12 GiB of memory, and runs only under --large"
    )
    config.addinivalue_line("markers", "sampled: runs a third of its slow cases, unless under --every-case")
    config.addinivalue_line("markers", "not_interpreted: too slow for Triton's interpreter")
    config.addinivalue_line("markers", "xdist_group: tests that must not run at the same time")
    if config.getoption("--gpu") and not GPU:
        raise pytest.UsageError("--gpu needs a CUDA device")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        native = () if metafunc.config.getoption("--gpu") else pf.ops.instruction_sets()
        metafunc.parametrize("device", [*native, "triton"], indirect=True)


@pytest.hookimpl(trylast=True)  # after -k, so that a case asked for by name runs
def pytest_collection_modifyitems(config, items):
    """What does not run is counted: as deselected if another option runs it, and else as skipped."""
    left_out = set() if config.getoption("--every-case") else _left_out(items)
    chosen = {item: _is_chosen(config, item) and item not in left_out for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not chosen[item]])
    items[:] = filter(chosen.get, items)
    for item in [] if GPU else items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        elif item.get_closest_marker("not_interpreted") and "triton" in item.name:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device: too slow for Triton's interpreter"))


def _left_out(items):
    """Of a kernel's cases, only those in Triton's interpreter are slow."""
    turns, left_out = defaultdict(lambda: cycle([True, False, False])), set()
    for item in items:
        if item.get_closest_marker("sampled"):
            device = item.callspec.params.get("device")
            if (device is None or (device == "triton" and not GPU)) and not next(turns[item.function]):
                left_out.add(item)
    return left_out


def _is_chosen(config, item):
    if bool(item.get_closest_marker("large")) != config.getoption("--large"):
        return False
    return not config.getoption("--gpu") or "device" in item.fixturenames or item.get_closest_marker("gpu")


@pytest.fixture
def device(request):
    """Runs the test once on each instruction set and once on Triton, forced, and gives the device to use."""
    with ExitStack() as stack:
        if request.param == "triton":
            pytest.importorskip("triton")
            if not GPU:
                importlib.import_module("tests.interpreter").speed_up()
            elif dispatch.choose(torch.ones(1, device="cuda")) != "triton":
                pytest.skip("Triton does not support this card, which runs the portable path")
            stack.enter_context(pf.backend("triton"))
            stack.enter_context(numpy.errstate(all="ignore"))  # the interpreter would warn of each inf - inf
            yield torch.device("cuda" if GPU else "cpu")
        else:
            stack.enter_context(pf.backend("cpu"))
            stack.enter_context(pf.ops.instruction_set(request.param))
            yield torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded_with_poisoned_outputs(monkeypatch):
    """An element that a kernel fails to write shows as NaN, and not as the last test's right answer."""
    torch.manual_seed(0)
    plans.forget()  # a plan would hold on to what an earlier test patched
    deferred.forget()
    empty = memory.empty

    def poisoned(*arguments, **options):
        out = empty(*arguments, **options)
        return out.fill_(torch.nan if out.is_floating_point() else torch.iinfo(out.dtype).max)

    monkeypatch.setattr(memory, "empty", poisoned)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
