import pytest
import torch


@pytest.fixture
def data():
    """23 fields, so that batches of 5 leave a short one, in units far from 1."""
    x = 50 + 10 * torch.randn(23, 2, 6, 5, generator=torch.Generator().manual_seed(1))
    return x, 1e-3 * (x[:, :1] - 0.5 * x[:, 1:])
