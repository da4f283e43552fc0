import pytest
import torch


@pytest.fixture(autouse=True)
def _float32_convolutions():
    """By default cuDNN runs the peers' convolutions in TF32, which is not exact enough to compare with."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
