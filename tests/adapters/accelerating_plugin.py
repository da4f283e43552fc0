"""A pytest plugin under which neuraloperator's own tests build accelerated layers and models."""

from collections import Counter

import pytest
import torch

import picp_fast as pf

outcomes = Counter()


def pytest_collection_modifyitems(items):
    for item in items:  # our settings make every warning an error
        item.add_marker(pytest.mark.filterwarnings("ignore:::neuralop", "ignore:::tensorly"))


@pytest.fixture(autouse=True)
def _accelerated(request, monkeypatch):
    # Its tests take a CUDA build of torch for a GPU.
    monkeypatch.setitem(vars(torch), "has_cuda", torch.cuda.is_available())
    built = []
    for name in ("SpectralConv", "FNOBlocks", "FNO", "TFNO"):
        if original := getattr(request.module, name, None):

            def build(*arguments, original=original, **options):
                built.append(pf.accelerate(original(*arguments, **options)))
                return built[-1]

            monkeypatch.setattr(request.module, name, build)
    yield
    layers = [entry for model in built for entry in pf.acceleration_report(model) if entry.spectral]
    reasons = sorted({reason for entry in layers for reason in entry.left})
    ran = "ran on our kernels" if any(entry.replaced for entry in layers) else "called no spectral layer"
    outcomes[f"had a layer left: it {' and it '.join(reasons)}" if reasons else ran] += 1


def pytest_terminal_summary(terminalreporter):
    for outcome, count in outcomes.most_common():
        terminalreporter.write_line(f"{count:6} tests {outcome}")
