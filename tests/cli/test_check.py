import json

import pytest

from picp_fast import check
from tests.cli.support import picp, picp_json


@pytest.fixture(autouse=True)
def _one_quick_case(monkeypatch):
    monkeypatch.setattr(check, "CASES", {"linear layer": check.CASES["linear layer"]})
    monkeypatch.setattr(check, "_seconds", lambda *_: 1.0)


def test_each_op_is_printed_with_its_error_and_speed_up():
    result = picp("check", "--device", "cpu")
    assert result.exit_code == 0
    *name, device, backend, error, speedup, verdict = result.stdout.splitlines()[1].split()
    assert (name, device, backend, speedup, verdict) == (["linear", "layer"], "cpu", "cpu", "1.0x", "ok")
    (row,) = picp_json("check", "--device", "cpu")["results"]
    assert row["passed"]
    assert f"{row['error']:.0e}" == error


def test_a_device_that_is_not_there():
    assert "device 'cuda:99' is not available" in picp("check", "--device", "cuda:99").stderr


def test_a_failure_is_named_and_fails_the_command(monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("out of resources")

    monkeypatch.setattr(check, "_measured", broken)
    result = picp("check", "--device", "cpu")
    assert (result.exit_code, result.stderr) == (1, "Error: 1 of 1 checks failed\n")
    assert "FAILED RuntimeError: out of resources" in result.stdout
    report = json.loads(picp("check", "--device", "cpu", "--json").stdout, parse_constant=pytest.fail)
    assert (report["passed"], report["results"][0]["error"]) == (False, None)
