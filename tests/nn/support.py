import torch
from torch import nn

import picp_fast as pf


def lively(model):
    """The initial spectral weights are so small that a fault in them would hide behind the skips."""
    for module in model.modules():
        if isinstance(module, pf.SpectralConv):
            nn.init.normal_(module.weight, std=module.in_channels**-0.5)
    return model


def small_fno(**options):
    return lively(pf.FNO(2, 3, **{"modes": (3, 2), "width": 6, "layers": 2} | options))


def gradients(model, x):
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
