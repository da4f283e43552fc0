import pytest
import torch


@pytest.fixture(autouse=True)
def _float32_convolutions():
    """By default cuDNN runs the peers' convolutions in TF32, which is not exact enough to compare with."""
    before, torch.backends.cudnn.conv.fp32_precision = torch.backends.cudnn.conv.fp32_precision, "ieee"
    yield
    torch.backends.cudnn.conv.fp32_precision = before
