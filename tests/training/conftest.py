import pytest
import torch

from picp_fast.training import data as training_data


@pytest.fixture
def data():
    """23 samples, so that batches of 5 leave a short one, in units far from 1."""
    x = 50 + 10 * torch.randn(23, 2, 6, 5, generator=torch.Generator().manual_seed(1))
    return x, 1e-3 * (x[:, :1] - 0.5 * x[:, 1:])


@pytest.fixture
def _streamed(monkeypatch):
    """In parts of five samples."""
    monkeypatch.setattr(training_data, "HELD_BYTES", 0)
    monkeypatch.setattr(training_data, "PART_BYTES", 5 * 3 * 6 * 5 * 4)
