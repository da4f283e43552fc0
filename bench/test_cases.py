"""Our side of each case under pytest-benchmark, to compare commits: `pytest bench --benchmark-autosave`."""

import pytest
import torch

from bench.suites import all_cases

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("case", all_cases(DEVICE), ids=lambda case: f"{case.work}: {case.shape}")
def test_ours(benchmark, case):
    run = case.prepare().ours

    def finished():
        result = run()
        torch.get_device_module(DEVICE).synchronize()
        return result

    assert finished().isfinite().all()
    benchmark.group = case.work
    benchmark(finished)
