import torch
from torch import nn
from torch.nn import functional

import picp_fast as pf
from tests.support import operators_run, relative_error


def results(model, inputs):
    """The output, the inputs' gradients, and the parameters' as one vector."""
    torch.manual_seed(1)
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = model(*inputs)
    leaves = [*inputs, *[p for p in model.parameters() if p.requires_grad]]
    gradients = torch.autograd.grad(
        y, leaves, torch.randn(y.shape, dtype=y.dtype).to(y), materialize_grads=True
    )
    y, *real = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in (y, *gradients)]
    flat = [gradient.flatten() for gradient in real]
    return y, *flat[: len(inputs)], torch.cat(flat[len(inputs) :])


def assert_same(fast, model, *inputs):
    errors = list(map(relative_error, results(fast, inputs), results(model, inputs)))
    assert all(error <= 1e-5 for error in errors), errors


def ran_fft(function):
    return any("fft" in name for name in operators_run(function))


def edited(base, name, function):
    """An instance of a subclass of `base` in which `function` is the method of that name."""
    return type("Edited", (base,), {name: function, "__module__": function.__module__})()


def sample(batch=2, grid=(8, 8)):
    return torch.randn(batch, 4, *grid)


def entry(fast, name):
    return next(entry for entry in pf.acceleration_report(fast) if entry.name == name)


def assert_all_replaced(fast):
    report = pf.acceleration_report(fast)
    assert not any(entry.left for entry in report), str(report)
    assert all(entry.replaced for entry in report if entry.spectral), str(report)


class Layer(nn.Module):
    """The classic layer, as people paste it."""

    def __init__(self, channels=4, modes=3):
        super().__init__()
        self.modes = modes
        self.weights1 = nn.Parameter(torch.randn(channels, channels, modes, modes, dtype=torch.cfloat) / 2)
        self.weights2 = nn.Parameter(torch.randn(channels, channels, modes, modes, dtype=torch.cfloat) / 2)

    def edit(self, spectrum):
        return spectrum

    def mix(self, corner, weight):
        return torch.einsum("bixy,ioxy->boxy", corner, weight)

    def forward(self, x):
        m, spectrum = self.modes, self.edit(torch.fft.rfft2(x))
        out = torch.zeros(spectrum.shape, dtype=spectrum.dtype, device=x.device)
        out[:, :, :m, :m] = self.mix(spectrum[:, :, :m, :m], self.weights1)
        out[:, :, -m:, :m] = self.mix(spectrum[:, :, -m:, :m], self.weights2)
        return torch.fft.irfft2(out, s=x.shape[-2:])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.w = Layer(), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return functional.gelu(self.conv(x) + self.w(x))
