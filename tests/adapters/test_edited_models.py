"""People edit these layers. Whatever they did, the accelerated model must compute the same."""

import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import gelu
from torch.utils.checkpoint import checkpoint

import picp_fast as pf
from tests.adapters.support import Block, Layer, assert_same, entry

FACTOR = 1.0
settings = types.SimpleNamespace(factor=1.0)


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-1e6, 1e6)  # no test input would reach the bound


def edited(base, name, function):
    return type("Edited", (base,), {name: function})()


def field(size=8):
    return torch.randn(2, 4, size, size)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda self, s: s * 1.001, "differs"),
        (lambda self, s: s.roll(1, 2), "differs"),
        (lambda self, s: s.conj(), "runs _conj"),
        (lambda self, s: s + s.detach() * 0, "runs detach"),
        (lambda self, s: torch.complex(s.real.clamp(max=1e6), s.imag), "runs clamp"),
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
    assert_same(pf.accelerate(layer), layer, field())
    with pytest.raises(RuntimeError, match=reason):
        pf.accelerate(layer, strict=True, example=field())


def test_each_shape_and_mode_gets_its_own_check():
    layer = edited(Layer, "edit", lambda self, s: s * 2 if s.shape[2] > 8 and self.training else s)
    fast = pf.accelerate(layer)
    for training, size in [(False, 8), (False, 10), (True, 8), (True, 10), (False, 10)]:
        assert_same(fast.train(training), layer.train(training), field(size))
    assert entry(fast, "").replaced == ("classic",)
    assert len(entry(fast, "").left) == 1


def test_float64_runs_the_original():
    layer = Layer()
    layer.weights1.data, layer.weights2.data = layer.weights1.cdouble(), layer.weights2.cdouble()
    fast, x = pf.accelerate(layer), field().double()
    assert torch.equal(fast(x), layer(x))
    assert "no float32" in entry(fast, "").left[0]


def in_place_sum(self, x):
    y = self.conv(x)
    y += self.w(x)
    return gelu(y)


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
        (lambda self, x: (self.conv(x) + self.w(x)).relu_() + 1, "replaced (spectral + skip)"),
        (lambda self, x: self.conv(self.w(gelu(self.w(x))) + x), "replaced (mlp + residual, spectral)"),
        (lambda self, x: torch.dropout(self.conv(x) + self.w(x), 0.5, True), "replaced (spectral + skip)"),
        (
            lambda self, x: (
                self.conv(x) + self.w(x) + torch.tensor(np.arange(8), dtype=x.dtype) * torch.tensor([0.1])
            ),
            "spectral + skip",
        ),
        (lambda self, x: self.conv(x) + x, "nothing to fuse"),
        (input_changed_between, "in place"),
        (through_numpy, "no operation shows"),
        (lambda self, x: self.conv(x) + self.w(x) * self.w.bias.data[0], "replaced (spectral, linear)"),
        (lambda self, x: self.conv(x) + self.w(x) * self.w.bias[0].item(), "reads a tensor's values"),
        (frozen_branch, "switches gradients"),
        (lambda self, x: self.conv(x) + checkpoint(self.w, x, use_reentrant=False), "left"),
        (tensor_hook, "left"),
        (lambda self, x: ClipGradient.apply(self.conv(x) + self.w(x)), "left"),
    ],
)
def test_an_edited_block(forward, outcome):
    block = edited(Block, "forward", forward)
    fast = pf.accelerate(block, strict=True)
    for scale in (1, 100):
        assert_same(fast, block, scale * field())
        block.w.bias.data += 1
    assert outcome in str(entry(fast, ""))


def test_changes_of_state_are_noticed(monkeypatch):
    cell = [1.0]

    class Scaled(Block):
        shared = 1.0

        def forward(self, x):
            factor = (
                self.own * self.table[0] * self.array[0] * self.shared * FACTOR * settings.factor * cell[0]
            )
            return self.activation(super().forward(x) * float(factor)) * self.tensor

    block = Scaled()
    vars(block).update(own=1.0, table={0: 1.0}, array=np.ones(1), tensor=torch.ones(1))
    block.activation = nn.LeakyReLU(0.5)
    fast, x = pf.accelerate(block), field()
    changes = [
        lambda m: setattr(m, "own", 2.0),
        lambda m: m.table.update({0: 3.0}),
        lambda m: m.array.fill(0.5),
        lambda m: setattr(m, "tensor", torch.full((1,), 2.0)),
        lambda m: m.tensor.fill_(3),
        lambda m: setattr(m.activation, "negative_slope", 0.1),
        lambda m: setattr(m, "activation", nn.Tanh()),
        lambda m: setattr(m.w, "bias", nn.Parameter(torch.ones(4))),
        lambda m: setattr(Scaled, "shared", 0.5),
        lambda m: monkeypatch.setitem(globals(), "FACTOR", 0.5),
        lambda m: monkeypatch.setattr(settings, "factor", 0.5),
        lambda m: cell.__setitem__(0, 0.5),
        lambda m: monkeypatch.setattr(Block, "forward", lambda self, x: self.conv(x) + self.w(x)),
    ]
    for change in [lambda m: None, *changes]:
        change(block), change(fast)
        assert_same(fast, block, x)
        assert_same(fast, block, x)
    assert not entry(fast, "").left


def test_side_effects_happen_once_per_call():
    class Counting(Block):
        def forward(self, x):
            self.calls += 1
            self.shapes.append(x.shape)
            return super().forward(x) * self.calls

    block = Counting()
    block.calls, block.shapes = 0, []
    fast, x = pf.accelerate(block), field()
    for _ in range(8):
        assert_same(fast, block, x)
    assert (fast.calls, len(fast.shapes)) == (8, 16)  # the list is shared with the original
    assert entry(fast, "conv").replaced == ("classic",)


def test_a_lazily_built_grid_delays_fusion_by_one_call():
    class Lazy(Block):
        grid = None

        def forward(self, x):
            if self.grid is None:
                self.grid = torch.from_numpy(np.linspace(0, 1, 8)).float()
            return super().forward(x + self.grid)

    block = Lazy()
    fast = pf.accelerate(block)
    assert_same(fast, block, field())
    assert not entry(fast, "").replaced
    assert_same(fast, block, field())
    assert entry(fast, "").replaced
