import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import picp_fast as pf
from picp_fast.adapters import calls, trace
from tests import stand_in
from tests.adapters.support import Block, Layer, assert_all_replaced, assert_same, entry, ran_fft
from tests.support import relative_error


@pytest.fixture
def model():
    return nn.Sequential(Block(), nn.BatchNorm2d(4), Block())


@pytest.fixture
def x():
    return torch.randn(2, 4, 8, 8)


def test_shares_parameters_and_leaves_the_original(model, x):
    fast = pf.accelerate(model, example=x)
    assert [*map(id, fast.parameters())] == [*map(id, model.parameters())]
    assert list(fast.state_dict()) == list(model.state_dict())
    assert repr(fast) == repr(model)
    assert isinstance(fast[0], Block)
    assert not ran_fft(lambda: fast(x).sum().backward())
    assert ran_fft(lambda: model(x))


def test_checks_leave_no_mark(model, x):
    expected, random_state = copy.deepcopy(model), torch.get_rng_state()
    fast = pf.accelerate(model, example=(x,))
    fast(x[:1]), expected(x[:1])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(p.grad is None for p in fast.parameters())
    assert fast[1].num_batches_tracked == 1
    assert relative_error(fast[1].running_var, expected[1].running_var) < 1e-6


def test_hooks_fire_once_whenever_they_were_added(model, x):
    seen = []
    handle = model[0].w.register_forward_hook(lambda module, inputs, y: seen.append("skip") or 2 * y)
    model[2].register_forward_pre_hook(lambda *_: seen.append("block"))
    fast = pf.accelerate(model, strict=True)
    fast(x)
    assert seen == ["skip", "block"]
    assert_same(fast, model, x)
    handle.remove()
    fast[2].conv.register_full_backward_hook(lambda *_: seen.append("backward"))
    seen.clear()
    fast(x).sum().backward()
    with nn.modules.module.register_module_forward_hook(
        lambda m, *_: seen.append(m) if m is fast[0].w else None
    ):
        fast(x)
    assert seen == ["block", "backward", fast[0].w, "block"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), pf.accelerate])
def test_copies_are_accelerated_too(model, x, duplicate):
    fast = duplicate(pf.accelerate(model, example=x))
    assert_same(fast, model, x)
    assert_all_replaced(fast)


@pytest.mark.parametrize("reentrant", [False, True])
def test_first_call_inside_a_checkpoint(model, x, reentrant):
    fast, x = pf.accelerate(model), x.requires_grad_()
    checkpoint(fast, x, use_reentrant=reentrant).square().sum().backward()
    assert relative_error(x.grad, *torch.autograd.grad(model(x).square().sum(), x)) < 1e-5
    assert_all_replaced(fast)


def test_a_checkpoint_sees_the_same_operations_twice(x):
    class Lazy(Block):
        grid = None

        def forward(self, x):
            if self.grid is None:
                self.grid = x.new_empty(8).fill_(1)
            return super().forward(x + self.grid)

    def gradient(model, x):
        y = x = x.clone().requires_grad_()
        for _ in range(6):
            y = checkpoint(model, y, use_reentrant=False, early_stop=False)
        return torch.autograd.grad(y.sum(), x)[0]

    for block in (Block(), Lazy()):
        fast = pf.accelerate(block)
        for batch in (x, x[:1]):
            assert relative_error(gradient(fast, batch), gradient(block, batch)) < 1e-5
        assert entry(fast, "conv").replaced == ("classic",)


def test_inference_mode_and_threads(model, x):
    fast = pf.accelerate(model.eval())
    with ThreadPoolExecutor(3) as pool:
        for y in pool.map(torch.inference_mode()(fast), [x] * 6):
            assert relative_error(y, model(x)) < 1e-5
    assert_same(fast, model, x)
    assert_all_replaced(fast)


def test_higher_and_forward_derivatives(model, x):
    def second(model):
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.view_as_real(
            torch.autograd.grad(slope.square().sum(), model[0].conv.weights2)[0].resolve_conj()
        )

    fast, x = pf.accelerate(model.eval()), x.requires_grad_()
    assert relative_error(second(fast), second(model)) < 1e-5
    assert relative_error(torch.func.jvp(fast, (x,), (x,))[1], torch.func.jvp(model, (x,), (x,))[1]) < 1e-5


def test_swapped_parameters_are_used(model, x):
    fast = pf.accelerate(model, example=x)
    doubled = {name: 2 * p for name, p in model.named_parameters()}
    call = torch.func.functional_call
    assert relative_error(call(fast, doubled, x), call(model, doubled, x)) < 1e-5
    assert_all_replaced(fast)


@torch.no_grad()
def test_a_planned_block_reads_its_weights_in_each_call(model, x):
    fast = pf.accelerate(model)
    for _ in range(4):
        assert relative_error(fast(x), model(x)) < 1e-5
        model[0].conv.weights1 = nn.Parameter(torch.randn_like(model[0].conv.weights1))
        model[0].w.bias = nn.Parameter(torch.randn(4))
    assert_all_replaced(fast)


def test_a_device_without_kernels(monkeypatch):
    monkeypatch.setattr(calls, "PLAIN", plain := {*calls.PLAIN, stand_in.StandIn})
    monkeypatch.setattr(trace, "PLAIN", plain)
    block, x = Block(), torch.randn(2, 4, 8, 8)
    fast = pf.accelerate(copy.deepcopy(block).to(stand_in.DEVICE), strict=True)
    assert relative_error(fast(x.to(stand_in.DEVICE)), block(x)) < 1e-5
    assert_all_replaced(fast)


def test_autocast_keeps_the_originals_types(x):
    block = Block()
    fast = pf.accelerate(block)
    with torch.autocast("cpu"):
        assert relative_error(fast(x), block(x)) < 1e-5
    assert entry(fast, "conv").replaced == ("classic",), str(pf.acceleration_report(fast))


def test_a_function_mode_sees_the_models_own_calls(model, x):
    class Relu(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (torch.relu if function is nn.functional.gelu else function)(*args, **(kwargs or {}))

    fast = pf.accelerate(model, example=x)
    with Relu():
        assert relative_error(fast(x), model(x)) < 1e-5
    with torch.device("cpu"):
        assert not ran_fft(lambda: fast(x))


def test_bad_input_raises_the_originals_error(model):
    with pytest.raises(RuntimeError, match="einsum"):
        pf.accelerate(model)(torch.ones(2, 3, 8, 8))


def test_strict_and_the_report():
    class SpectralConv4d(nn.Module):
        pass

    with pytest.raises(RuntimeError, match="no spectral layer was found"):
        pf.accelerate(nn.Conv2d(2, 2, 1), strict=True)
    mixed = nn.ModuleDict({"known": Layer(), "odd": SpectralConv4d(), "own": pf.SpectralConv(1, 1, 2)})
    with pytest.raises(RuntimeError, match="odd: left: it has weights in no layout that we know"):
        pf.accelerate(mixed, strict=True)
    assert str(pf.acceleration_report(pf.accelerate(mixed))).splitlines() == [
        "known: not called yet, or only within a fused block",
        "odd: left: it has weights in no layout that we know",
        "own: replaced (ours already)",
    ]
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module"):
        pf.accelerate(len)


def test_no_peer_or_compiler_is_imported():
    code = (
        "import sys, torch, picp_fast as pf; from tests.adapters.support import Block\n"
        "with torch.no_grad(): pf.accelerate(Block(), strict=True, example=torch.ones(1, 4, 8, 8))\n"
        "print(*sys.modules)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"neuralop", "physicsnemo", "pdebench", "torch._dynamo"} & set(modules)
