import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import picp_fast as pf
from picp_fast.ops import dispatch, native
from tests.nn.support import small_fno
from tests.support import relative_error


def python(code, **environment):
    variables = {
        name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"
    } | environment
    code = (
        "import sys, torch, picp_fast as pf\nlayer, x = pf.SpectralConv(1, 1, 2), torch.ones(1, 1, 8)\n"
        + code
    )
    return subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)


def test_choice_follows_dtype_and_device():
    assert dispatch.choose(torch.ones(1)) == "cpu"
    assert dispatch.choose(torch.ones(1).double()) == "reference"
    assert dispatch.choose(torch.ones(1, device="meta")) == "reference"


def test_forcing_nests_and_stays_in_its_thread():
    pytest.importorskip("triton")
    x = torch.ones(1)
    with pf.backend("reference"), ThreadPoolExecutor(1) as pool:
        with pf.backend("triton"):
            assert dispatch.choose(x) == "triton"
        assert dispatch.choose(x) == "reference"
        assert pool.submit(dispatch.choose, x).result() == "cpu"
    assert dispatch.choose(x) == "cpu"


def test_a_forced_backend_that_cannot_run_raises():
    layer = pf.SpectralConv(1, 1, 2).double()
    with pf.backend("cpu"), pytest.raises(RuntimeError, match=r"no kernel for torch\.float64"):
        layer(torch.ones(1, 1, 8).double())


def test_triton_on_the_cpu_needs_its_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("picp_fast.ops.launch.INTERPRETED", False)
    with pf.backend("triton"), pytest.raises(RuntimeError, match="needs CUDA tensors"):
        pf.SpectralConv(1, 1, 2)(torch.ones(1, 1, 8))


def test_unknown_names_list_the_choices():
    with pytest.raises(ValueError, match="reference, cpu, triton"), pf.backend("gpu"):
        pass
    with pytest.raises(ValueError, match="baseline"), pf.ops.instruction_set("mmx"):
        pass


@pytest.mark.parametrize("name", ["baseline", "avx2", "avx512"])
def test_the_forced_instruction_sets_library_runs(name, monkeypatch):
    if name not in pf.ops.instruction_sets():
        pytest.skip(f"this processor has no {name}")
    library, calls = native._load(name), []
    mix = library.mix
    monkeypatch.setattr(library, "mix", lambda *arguments: calls.append(mix(*arguments)))
    with pf.ops.instruction_set(name):
        pf.SpectralConv(1, 1, 2)(torch.ones(1, 1, 8))
    assert len(calls) == 1
    assert Path(library.__file__).name.split(".")[0] == name


def test_start_up_loads_one_instruction_set_and_no_large_library():
    run = python("layer(x); print(*sys.modules)", PICP_INSTRUCTION_SET="baseline")
    modules = set(run.stdout.split())
    assert {name for name in modules if name.startswith("picp_fast_kernels.")} == {
        "picp_fast_kernels.baseline"
    }
    assert not modules & {"matplotlib", "scipy", "triton", "torch._dynamo"}


def test_a_broken_extension_is_an_error():
    assert "C++ kernels did not load" in python("sys.modules['picp_fast_kernels'] = None; layer(x)").stderr


def test_without_an_extension_the_reference_runs_and_says_so_once(monkeypatch):
    model, x = small_fno(dropout=0.1).eval(), torch.randn(2, 2, 8, 8)
    expected = model(x)
    monkeypatch.setattr(native, "_INSTALLED", False)
    monkeypatch.setattr(native, "call", None)
    native._warn_once.cache_clear()
    with pytest.warns(match="portable") as caught, torch.no_grad():
        results = model(x), model.train()(x), pf.ops.kth_value(x, 1)
    assert len(caught) == 1
    assert relative_error(results[0], expected) < 1e-5
    with pf.backend("cpu"), pytest.raises(RuntimeError, match="were not built"):
        model(x)


@pytest.mark.parametrize(
    ("capability", "hip", "triton", "expected"),
    [
        pytest.param((7, 0), None, True, "reference", id="V100"),
        pytest.param((7, 5), None, True, "reference", id="T4"),
        pytest.param((8, 0), None, True, "triton", id="A100"),
        pytest.param((12, 0), None, True, "triton", id="RTX 5090"),
        pytest.param((9, 0), None, False, "reference", id="H100 without Triton"),
        pytest.param((9, 4), "7.0", True, "reference", id="MI300"),
    ],
)
def test_only_cards_that_triton_supports_get_its_kernels(
    monkeypatch, request, capability, hip, triton, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(dispatch, "_import", lambda _: SimpleNamespace(obstacle=lambda: None))
    monkeypatch.setattr(dispatch, "find_spec", lambda name: triton or None)
    dispatch._is_supported.cache_clear()
    request.addfinalizer(dispatch._is_supported.cache_clear)
    x = SimpleNamespace(dtype=torch.float32, is_cpu=False, is_cuda=True, device=torch.device("cuda", 0))
    assert dispatch.choose(x) == expected
    if expected == "reference":
        with pf.backend("triton"), pytest.raises(RuntimeError, match=r"capability 8\.0"):
            dispatch.choose(x)


@pytest.mark.parametrize(
    ("compiler", "message"), [(None, "needs a C compiler"), ("/usr/bin/gcc", "build its driver.*Python.h")]
)
def test_a_card_whose_launchers_cannot_be_built_takes_the_portable_path(
    monkeypatch, request, compiler, message
):
    def target():
        raise RuntimeError("Python.h: No such file")

    triton = pytest.importorskip("triton")
    monkeypatch.setattr(
        triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=target))
    )
    monkeypatch.setattr("shutil.which", lambda _: compiler)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    dispatch._is_supported.cache_clear()
    request.addfinalizer(dispatch._is_supported.cache_clear)
    x = SimpleNamespace(dtype=torch.float32, is_cpu=False, is_cuda=True, device=torch.device("cuda", 0))
    with pytest.warns(match=f"portable path.*{message}") as caught:
        assert dispatch.choose(x) == dispatch.choose(x) == "reference"
    assert len(caught) == 1
