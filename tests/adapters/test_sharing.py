"""A model and its accelerated form are one model: whatever is done to either shows in both."""

import copy
import gc
import pickle
import time
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.nn.utils import parametrizations, parametrize, prune

import picp_fast as pf
from tests.adapters.support import Block, Layer, assert_all_replaced, assert_same, entry, ran_fft, sample
from tests.support import relative_error


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.dropout = nn.Sequential(Block(), Block()), nn.Dropout(0.3)
        self.head, self.scale = nn.Conv2d(4, 4, 1), 1.0

    def forward(self, x):
        return self.head(self.dropout(self.blocks(x))) * self.scale


class RealLayer(Layer):
    """With real and imaginary parts on a last axis, as PhysicsNeMo stores them."""

    def __init__(self):
        super().__init__()
        for name in ("weights1", "weights2"):
            setattr(self, name, nn.Parameter(torch.view_as_real(getattr(self, name).detach())))

    def mix(self, corner, weight):
        return super().mix(corner, torch.view_as_complex(weight))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def wrap_forward(module):
    before = module.forward
    module.forward = lambda x: 2 * before(x)


CHANGES = {
    "eval": lambda m: m.eval(),
    "attribute": lambda m: setattr(m, "scale", 2.0),
    "head": lambda m: setattr(m, "head", nn.Conv2d(4, 4, 1)),
    "layer": lambda m: setattr(m.blocks[0], "conv", Layer(modes=2)),
    "append": lambda m: m.blocks.append(Block()),
    "insert": lambda m: m.blocks.insert(0, m.blocks[1]),
    "delete": lambda m: m.blocks.pop(0),
    "assign": lambda m: m.load_state_dict(Model().state_dict(), assign=True),
    "hook": lambda m: m.blocks[0].register_forward_hook(lambda module, x, y: 2 * y),
    "hook inside": lambda m: m.blocks[0].w.register_forward_pre_hook(lambda module, x: 2 * x[0]),
    "hook on a layer": lambda m: m.blocks[0].conv.register_forward_hook(lambda module, x, y: 2 * y),
    "forward": lambda m: wrap_forward(m.blocks[0]),
    "layer's forward": lambda m: wrap_forward(m.blocks[0].conv),
    "pruning": lambda m: prune.l1_unstructured(m.blocks[0].w, "weight", 0.5),
    "pruned layer": lambda m: prune.custom_from_mask(
        m.blocks[0].conv, "weights1", torch.eye(3).expand(4, 4, 3, 3)
    ),
    "spectral norm": lambda m: parametrizations.spectral_norm(m.blocks[0].w).eval(),
    "parametrized layer": lambda m: parametrize.register_parametrization(
        m.blocks[0].conv, "weights1", Doubled()
    ),
}


@pytest.mark.parametrize("side", ["original", "accelerated"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_either_shows_in_both(change, side):
    model, x = Model(), sample()
    expected, fast = copy.deepcopy(model), pf.accelerate(model, example=x)
    for target in (expected, model if side == "original" else fast):
        torch.manual_seed(2)
        change(target)
    assert_same(fast, expected, x)
    assert_same(model, expected, x)
    assert list(fast.state_dict()) == list(model.state_dict()) == list(expected.state_dict())


def test_the_original_keeps_its_own_code_and_new_parts_are_accelerated():
    model, x = Model(), sample()
    fast = pf.accelerate(model)
    fast.blocks.append(fast.blocks[0])
    model.blocks.append(Block())
    assert not ran_fft(lambda: fast(x))
    assert [type(block) for block in model.blocks] == [Block] * 4
    assert b"picp_fast" not in pickle.dumps(model)


def test_a_parametrization_comes_and_goes_on_the_model_itself():
    layer, x = Layer(), sample()
    fast = pf.accelerate(layer, example=x)
    for _ in range(2):
        parametrize.register_parametrization(layer, "weights2", Doubled())
        assert_same(fast, layer, x)
        assert_same(copy.deepcopy(fast), layer, x)
        parametrize.remove_parametrizations(fast, "weights2", leave_parametrized=False)
        assert_same(fast, layer, x)
    assert type(layer) is Layer


def test_it_passes_for_the_original():
    model = Model()
    fast = pf.accelerate(model)
    names, seen = {module: name for name, module in model.named_modules()}, []
    model.blocks[1].register_forward_hook(lambda module, *_: seen.append(names[module]))
    fast(sample())
    assert seen == ["blocks.1"]
    assert fast.__class__ is Model
    assert fast.head is model.head
    assert type(type(fast)()) is Model
    assert [name for name, _ in fast.named_modules()] == list(names.values())
    assert_same(fast.blocks[:1], model.blocks[0], sample())


def test_copies_share_what_the_originals_copies_would():
    model = Model()
    fast = pf.accelerate(model)
    shallow, deep, (model_too, fast_too) = copy.copy(fast), copy.deepcopy(fast), copy.deepcopy((model, fast))
    shallow.scale, deep.scale, model_too.scale = 2, 3, 4
    assert [m.scale for m in (model, shallow, deep, fast_too)] == [1, 2, 3, 4]
    assert shallow.head is model.head
    assert deep.head.weight is not model.head.weight


def test_a_module_with_slots_is_left():
    class Slotted(Block):
        __slots__ = ("factor",)

    model = nn.Sequential(Slotted(), Block())
    fast = pf.accelerate(model)
    assert_same(fast, model, sample())
    assert entry(fast, "0.conv").left == ("was not accelerated",)
    assert entry(fast, "1.conv").replaced == ("classic",)


def test_the_garbage_collectors_callbacks_are_not_taken_for_the_models_code():
    model, times, thresholds = nn.Sequential(Block()), [], gc.get_threshold()
    fast = pf.accelerate(model)
    gc.callbacks.append(lambda *_: times.append(time.perf_counter()))
    gc.set_threshold(5, 10**6)
    try:
        assert_same(fast, model, sample())
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
    assert times
    assert gc.isenabled()
    assert entry(fast, "0.conv").replaced == ("classic",)


def test_a_model_that_the_first_release_pickled():
    stored = torch.load(Path(__file__).parent / "stored" / "accelerated-1.pt", weights_only=False)
    for fast in (stored["model"], pickle.loads(pickle.dumps(stored["model"]))):
        assert relative_error(fast(stored["x"]), stored["y"]) < 1e-6
        assert_all_replaced(fast)


@pytest.mark.parametrize("side", ["original", "accelerated"])
def test_fsdp(side, tmp_path):
    from torch.distributed.fsdp import fully_shard

    def step(model):
        (y := model(x)).square().sum().backward()
        return y

    model, x = Model().eval(), sample()
    for block in model.blocks:  # FSDP has no complex parameters
        block.conv = RealLayer()
    expected, fast = copy.deepcopy(model), pf.accelerate(model, example=x)
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(str(tmp_path / "store")), rank=0, world_size=1
    )
    try:
        target = model if side == "original" else fast
        for module in (*target.blocks, target):
            fully_shard(module)
        for _ in range(2):
            assert relative_error(step(fast), step(expected)) < 1e-5
        for ours, theirs in zip(fast.parameters(), expected.parameters(), strict=True):
            assert relative_error(ours.grad.full_tensor(), theirs.grad) < 1e-5
        assert not ran_fft(lambda: step(fast))
    finally:
        distributed.destroy_process_group()


def test_lora():
    peft = pytest.importorskip("peft")
    model, x = Model().eval(), sample()
    expected, fast = copy.deepcopy(model), pf.accelerate(model, example=x)
    for target in (expected, fast):
        torch.manual_seed(2)
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=2, target_modules=["w"], init_lora_weights=False), target
        )
    for enabled in (True, False, True):
        for block in (*expected.blocks, *model.blocks):
            block.w.enable_adapters(enabled)
        assert relative_error(fast(x), expected(x)) < 1e-5
    assert_same(fast, expected, x)
    assert not ran_fft(lambda: fast(x))
