import math

import pytest
import torch

from picp_fast import check
from picp_fast.ops import native
from tests.stand_in import DEVICE


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    monkeypatch.setattr(check, "_seconds", lambda *_: 1.0)


def only(monkeypatch, *names):
    monkeypatch.setattr(check, "CASES", {name: check.CASES[name] for name in names})


def test_every_op_passes_here_and_the_generator_is_left_alone():
    state = torch.get_rng_state()
    results = [result for result in check.check_kernels() if result.device.type == "cpu"]
    assert [(result.op, result.backend, result.passed) for result in results] == [
        (name, "cpu", True) for name in check.CASES
    ]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_device_without_kernels_has_its_portable_path_checked(monkeypatch):
    only(monkeypatch, "Fourier block, 2D", "dropout", "band's metrics")
    results = list(check.check_kernels([DEVICE]))
    assert [(r.backend, r.passed, r.speedup) for r in results] == [("reference", True, None)] * 3


@pytest.mark.parametrize("fault", ["small error", "NaN", "exception"])
def test_a_faulty_gradient_kernel_fails_and_the_others_still_run(monkeypatch, fault):
    only(monkeypatch, "linear layer", "dropout")
    call = native.call

    def faulty(kernel, *arguments):
        call(kernel, *arguments)
        if kernel == "linear_gradients":
            if fault == "exception":
                raise RuntimeError("out of resources")
            arguments[-1].mul_(math.nan if fault == "NaN" else 1.0001)

    monkeypatch.setattr(native, "call", faulty)
    broken, sound = check.check_kernels(["cpu"])
    assert (broken.passed, sound.passed) == (False, True)
    assert broken.failure == ("RuntimeError: out of resources" if fault == "exception" else None)
