"""New batch sizes and grids cost no new check, unless the module's code treats them differently."""

import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import picp_fast as pf
from bench import peers
from picp_fast.adapters import checks
from tests.adapters.support import Block, Layer, assert_same, edited, entry, ran_fft, sample
from tests.support import operators_run, relative_error


class Checkpointed(torch.nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


@pytest.fixture
def checked(monkeypatch):
    """The modules that have been checked."""
    modules, check = [], checks.check
    monkeypatch.setattr(checks, "check", lambda module, *rest: modules.append(module) or check(module, *rest))
    return modules


def neuraloperator(**options):
    return pytest.importorskip("neuralop.models").FNO((4, 6), 4, 1, hidden_channels=4, n_layers=2, **options)


@pytest.mark.parametrize(
    "build",
    [
        neuraloperator,
        lambda: neuraloperator(factorization="tucker", domain_padding=0.1),
        lambda: peers.ClassicFNO(pf.FNO(4, 1, (3, 2), width=4, layers=2)),
    ],
    ids=["neuraloperator", "Tucker", "classic"],
)
def test_twenty_new_shapes_need_no_check(build, checked):
    model, rng = build(), random.Random(0)
    fast = pf.accelerate(model, example=sample(2, (32, 32)))
    checked.clear()
    for batch in range(1, 21):
        x = sample(batch, [rng.randint(8, 16) + 40 // batch for _ in range(2)])
        assert relative_error(fast(x), model(x)) < 1e-5
    assert not checked
    assert not any(entry.left for entry in pf.acceleration_report(fast))
    x = sample(3, (31, 30))
    assert not any(
        "fft" in name or name in ("aten::conv1d", "aten::convolution") for name in operators_run(fast, x)
    )
    assert_same(fast, model, x)


def test_a_shape_that_recurs_is_fused(checked):
    block = Block()
    fast = pf.accelerate(block, example=sample())
    checked.clear()
    for expected in ([], [], [], [block], [block]):
        assert_same(fast, block, sample(3))
        assert checked == expected


def test_a_state_that_keeps_changing_is_checked_rarely(checked):
    block = edited(Block, "forward", lambda self, x: Block.forward(self, x) * self.step)
    fast, x = pf.accelerate(block), sample()
    for block.step in range(1, 61):
        assert relative_error(fast(x), block(x)) < 1e-5
    assert checked.count(block) == 3


def test_a_state_that_keeps_changing_inside_a_checkpoint(checked):
    block = edited(Block, "forward", lambda self, x: Block.forward(self, x) * self.step)
    fast, x = pf.accelerate(block), sample()
    for block.step in range(1, 7):
        assert_same(Checkpointed(fast), block, x)
    assert checked.count(block) == 2


def test_an_argument_that_keeps_changing_is_not_checked(checked):
    block = edited(Block, "forward", lambda self, x, time: Block.forward(self, x) * time)
    fast, x = pf.accelerate(block), sample()
    for time in range(1, 21):
        assert relative_error(fast(x, time), block(x, time)) < 1e-5
    assert checked.count(block) == 1


def first_rows_only(self, spectrum):
    kept = torch.zeros_like(spectrum)
    kept[:, :, :16] = spectrum[:, :, :16]
    return kept


def forward_with(finish):
    return lambda self, x: finish(Layer.forward(self, x), x)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("edit", lambda self, s: 2 * s if len(s) == 7 else s),
        ("edit", lambda self, s: 2 * s if s.size(2) > 16 else s),
        ("edit", lambda self, s: 2 * s if s.numel() > 2000 else s),
        ("edit", first_rows_only),
        ("forward", forward_with(lambda y, x: 2 * y if len(x) > 5 else y)),
        ("forward", forward_with(lambda y, x: 2 * y if x.shape[2:] == (20, 20) else y)),
        ("forward", forward_with(lambda y, x: 2 * y if x.shape[-1] % 5 == 0 else y)),
        ("forward", forward_with(lambda y, x: 2 * y if 0.5 * x.shape[-1] > 9 else y)),
        ("forward", forward_with(lambda y, x: y * {20: 2}.get(x.shape[-1], 1))),
        ("forward", forward_with(lambda y, x: y * (1 + x.shape[-1] // 20))),
        ("forward", forward_with(lambda y, x: y * (x.shape[-1] / 8))),
        ("forward", forward_with(lambda y, x: y[:5])),
        ("forward", forward_with(lambda y, x: y[..., : 2 * (x.shape[-1] // 2)])),
        ("forward", forward_with(lambda y, x: y[..., : min(x.shape[-1], 12)])),
        ("forward", forward_with(lambda y, x: y.squeeze())),
    ],
)
def test_a_layer_that_treats_some_shapes_differently(name, function):
    layer = edited(Layer, name, function)
    fast = pf.accelerate(layer, example=sample())
    assert not ran_fft(lambda: fast(sample()))
    for batch, grid in [(7, (8, 8)), (1, (8, 8)), (2, (20, 20)), (2, (9, 9)), (2, (5, 4))]:
        x = sample(batch, grid)
        assert relative_error(fast(x), layer(x)) < 1e-5


def test_a_layer_that_only_works_on_even_grids_takes_any_batch(checked):
    layer = edited(
        Layer, "forward", lambda self, x: torch.fft.irfft2(torch.fft.rfft2(Layer.forward(self, x)))
    )
    fast = pf.accelerate(layer, example=sample())
    assert not ran_fft(lambda: fast(sample(5)))
    assert len(checked) == 1
    assert fast(sample(2, (9, 9))).shape == (2, 4, 9, 8)
    assert entry(fast, "").left == ("met a new shape or state, which is checked only once it recurs",)


@pytest.mark.gpu
def test_each_batch_size_gives_what_the_original_gives_on_a_card(monkeypatch):
    """A check on 2 samples of this size does not stand for 320: on an H100 the results were 0.9% apart."""
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    model = pytest.importorskip("neuralop.models").FNO((32,), 1, 1, hidden_channels=64).cuda()
    fast = pf.accelerate(model)
    for batch in 2, 320:
        x = torch.randn(batch, 1, 1024, device="cuda")
        assert relative_error(fast(x), model(x)) < 1e-5
