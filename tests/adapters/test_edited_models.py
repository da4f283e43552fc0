"""People edit these layers. Whatever they did, the accelerated model must compute the same."""

import random

import numpy as np
import pytest
import torch
from torch.nn.functional import gelu, silu
from torch.utils.checkpoint import checkpoint

import picp_fast as pf
from tests.adapters.support import Block, Layer, assert_same, edited, entry, ran_fft, sample
from tests.support import relative_error


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-1e6, 1e6)  # no test input would reach the bound


@pytest.mark.parametrize(
    "edit",
    [
        lambda self, s: s * 1.001,
        lambda self, s: s.roll(1, 2),
        lambda self, s: s.conj(),
        lambda self, s: s + s.detach(),
        lambda self, s: torch.complex(s.real.clamp(max=100), s.imag),  # no test input reaches the bound
    ],
)
def test_an_edit_between_the_transforms_is_kept(edit):
    layer = edited(Layer, "edit", edit)
    fast = pf.accelerate(layer, strict=True)
    assert_same(fast, layer, 100 * sample())
    assert entry(fast, "").replaced == ("analysis, 2 x mix, synthesis",)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda self, s: s if s.abs().max() < 1e6 else s / 2, "reads a tensor's values"),
        (lambda self, s: s * (1 + 1e-9 * random.random()), "random numbers"),
        (lambda self, s: s * (1 + 1e-9 * np.random.rand()), "random numbers"),
        (
            lambda self, s: torch.complex(ClipGradient.apply(s.real), s.imag),
            "switches gradients|backward pass",
        ),
    ],
)
def test_an_edited_layer_stays(edit, reason):
    layer = edited(Layer, "edit", edit)
    assert_same(pf.accelerate(layer), layer, sample())
    with pytest.raises(RuntimeError, match=reason):
        pf.accelerate(layer, strict=True, example=sample())


def test_each_shape_and_mode_gets_its_own_check():
    layer = edited(Layer, "edit", lambda self, s: s * 2 if s.shape[2] > 8 and self.training else s)
    fast = pf.accelerate(layer)
    for training, size in [(False, 8), (False, 10), (True, 8), (True, 10), (False, 10)]:
        assert_same(fast.train(training), layer.train(training), sample(2, (size, size)))
    assert entry(fast, "").replaced == ("classic",)
    assert entry(fast, "").left == ("met a new shape or state, which is checked only once it recurs",)


def test_float64_runs_on_the_portable_path():
    block = Block()
    for parameter in block.parameters():
        parameter.data = parameter.to(torch.cdouble if parameter.is_complex() else torch.double)
    fast, x = pf.accelerate(block, strict=True), sample().double()
    assert relative_error(fast(x), block(x)) < 1e-13
    assert_same(fast, block, x)
    assert entry(fast, "").replaced == ("spectral + skip + gelu",)
    assert not ran_fft(lambda: fast(x))


def test_a_mask_of_ones_is_not_taken_for_no_mask():
    layer = edited(Layer, "edit", lambda self, s: s * self.mask)
    layer.register_buffer("mask", torch.ones(8, 5))
    fast = pf.accelerate(layer, example=sample())
    layer.mask[1] = 0
    assert_same(fast, layer, sample())


def test_weights_can_be_untied():
    block = edited(Block, "forward", lambda self, x: self.conv(self.v(x)) + self.w(x))
    block.v = torch.nn.Conv2d(4, 4, 1)
    block.v.weight = block.w.weight
    fast = pf.accelerate(block, example=sample())
    fast.v.weight = block.v.weight = torch.nn.Parameter(torch.randn(4, 4, 1, 1))
    assert_same(fast, block, sample())


def in_place_sum(self, x):
    y = self.conv(x)
    y += self.w(x)
    return gelu(y)


def with_tanh(self, x):
    x = x / x.std()  # where tanh saturates, its slope magnifies any rounding
    return (self.w(x) + self.w.bias[:, None, None] + self.conv(x)).tanh()


def reused_branch(self, x):
    y = self.conv(x)
    return gelu(y + self.w(x)) * y


def reused_sum(self, x):
    z = self.conv(x) + self.w(x)
    return gelu(z) + z


def input_changed_between(self, x):
    x = x * 1
    y = self.w(x.clone())
    view = x.transpose(2, 3)
    x.mul_(2)
    return self.conv(view) + y


def changed_through_a_reshape(self, x):
    y = self.conv(x) + self.w(x)
    y.flatten(2).mul_(2)
    return y


def through_numpy(self, x):
    return self.conv(x) + self.w(x) * float(np.asarray(x.detach()).max() < 50)


def frozen_branch(self, x):
    with torch.no_grad():
        y = self.w(x)
    return self.conv(x) + y


def tensor_hook(self, x):
    y = self.conv(x) + self.w(x)
    y.register_hook(lambda g: g.clamp(-1e6, 1e6))
    return y


@pytest.mark.parametrize(
    ("forward", "outcome"),
    [
        (in_place_sum, "replaced (spectral + skip + gelu)"),
        (reused_branch, "replaced (spectral, linear)"),
        (reused_sum, "replaced (spectral + skip)"),
        (lambda self, x: gelu(self.conv(x) + self.w(x), approximate="tanh"), "replaced (spectral + skip)"),
        (lambda self, x: gelu(self.conv(x) + self.w(x.flip(2))), "replaced (spectral, linear)"),
        (lambda self, x: torch.add(self.conv(x), self.w(x), alpha=2), "replaced (spectral, linear)"),
        (lambda self, x: (self.conv(x) + self.w(x)).relu_() + 1, "replaced (spectral + skip + relu)"),
        (lambda self, x: silu(self.w(x) + self.conv(x), inplace=True), "replaced (spectral + skip + silu)"),
        (
            with_tanh,
            "(spectral + skip + tanh)",
        ),
        (lambda self, x: self.w(x) - self.conv(x), "replaced (linear, spectral)"),
        (
            lambda self, x: self.conv(x) - (x - self.w(self.w(x).relu())),
            "replaced (spectral, mlp + residual)",
        ),
        (lambda self, x: (-1 - self.conv(x) - self.w(silu(self.w(x)))).relu(), "mlp + residual + relu"),
        (lambda self, x: self.conv(self.w(gelu(self.w(x))) + x), "replaced (mlp + residual, spectral)"),
        (lambda self, x: torch.dropout(self.conv(x) + self.w(x), 0.5, True), "replaced (spectral + skip)"),
        (
            lambda self, x: (
                self.conv(x) + self.w(x) + torch.tensor(np.arange(8), dtype=x.dtype) * torch.tensor([0.1])
            ),
            "spectral + skip",
        ),
        (lambda self, x: self.conv(x) + x, "nothing to fuse"),
        (input_changed_between, "replaced (linear, spectral)"),
        (changed_through_a_reshape, "in place"),
        (through_numpy, "no operation shows"),
        (lambda self, x: self.conv(x) + self.w(x) * self.w.bias.data[0], "replaced (spectral, linear)"),
        (lambda self, x: self.conv(x) + self.w(x) * self.w.bias[0].item(), "reads a tensor's values"),
        (frozen_branch, "switches gradients"),
        (lambda self, x: self.conv(x) + checkpoint(self.w, x, use_reentrant=False), "left"),
        (tensor_hook, "left"),
        (
            lambda self, x: self.conv(x) + self.w(x) * torch.tensor([self.w.bias.detach()[0]]),
            "reads a tensor's values",
        ),
        (lambda self, x: self.conv(x) + self.w(x) * len(x[x > 50]), "shape depends on values"),
        (lambda self, x: ClipGradient.apply(self.conv(x) + self.w(x)), "left"),
    ],
)
def test_an_edited_block(forward, outcome):
    block = edited(Block, "forward", forward)
    fast = pf.accelerate(block, strict=True)
    for scale in (1, 100):
        assert_same(fast, block, scale * sample())
        block.w.bias.data += 1
    assert outcome in str(entry(fast, ""))
