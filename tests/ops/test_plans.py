"""A replayed pass gives the bits of the plain one, whatever changes between two calls."""

import copy
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import picp_fast as pf
from picp_fast.ops import memory, plans, recording
from tests.nn.support import gradients, small_fno
from tests.ops.support import Calls, layer, operands
from tests.support import on_reference, relative_error


@pytest.fixture
def replays(monkeypatch):
    """What each recording gave."""
    made, record = [], recording.record

    def noted(*arguments):
        result, replay = record(*arguments)
        made.append(replay)
        return result, replay

    monkeypatch.setattr(recording, "record", noted)
    return made


def planned(function, *arguments):
    """Two calls, after which the next one is a replay."""
    function(*arguments), function(*arguments)
    return function


def unplanned(function, *arguments):
    plans.forget()
    return function(*arguments)


MODELS = {
    "2D": ((5, 6), {"padding": 0.25}),
    "long line": ((700,), {"modes": 12}),
    "fft": ((210,), {"modes": 100}),
    "four axes": ((2, 2, 2, 4), {"modes": (1, 1, 1, 2)}),
    "factorized": ((3, 4), {"factorized": True}),
    "dropout": ((9,), {"modes": 3, "dropout": 0.5}),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("training", [False, True])
def test_a_replay_serves_another_model_and_input(device, replays, name, training):
    grid, options = MODELS[name]
    if name != "2D" and device.type == "cpu" and pf.ops.dispatch.forced() == "triton" and training:
        options = options | {"layers": 1}  # the interpreter is slow

    def run(model, x):
        torch.manual_seed(1)
        with torch.set_grad_enabled(training):
            return gradients(model, x) if training else [model(x)]

    first, second = [
        (small_fno(width=2, **options).to(device), torch.randn(1, 2, *grid, device=device)) for _ in "12"
    ]
    expected = run(*second)
    run(*first)
    recorded = len(replays)
    assert all(map(torch.equal, run(*second), expected))
    assert len(replays) == recorded > 0
    assert None not in replays


def test_a_model_without_gradients_is_one_plan(monkeypatch):
    model, x = small_fno().requires_grad_(False), torch.randn(2, 2, 8, 8)
    expected = planned(model, x)(x)
    monkeypatch.setattr(pf.ops, "mlp", None)
    monkeypatch.setattr(pf.ops.native, "call", None)
    assert torch.equal(model(x), expected)


def hook(model):
    model.blocks[1].skip.register_forward_hook(lambda _, __, y: 2 * y)


EDITS = {
    "in place": lambda model: model.blocks[1].spectral.weight.mul_(2),
    "data": lambda model: setattr(model.hidden.weight, "data", torch.randn(128, 6)),
    "replaced": lambda model: setattr(model.lift, "bias", torch.nn.Parameter(torch.randn(6))),
    "transposed": lambda model: setattr(model.hidden.weight, "data", torch.randn(6, 128).T),
    "tied": lambda model: setattr(model.blocks[0], "skip", model.blocks[1].skip),
    "activation": lambda model: setattr(model.blocks[0], "gelu", False),
    "padding": lambda model: setattr(model, "padding", 0.5),
    "hook": hook,
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_an_edited_model_is_not_served_its_old_plan(edit):
    model, x = small_fno(), torch.randn(2, 2, 8, 8)
    before = planned(model, x)(x)
    EDITS[edit](model)
    expected = on_reference(model, x)
    assert relative_error(before, expected) > 1e-3
    assert all(relative_error(model(x), expected) < 1e-5 for _ in range(3))


@torch.no_grad()
def test_each_replay_draws_new_dropout():
    model, x = small_fno(dropout=0.5), torch.randn(2, 2, 8, 8)
    assert not torch.equal(planned(model, x)(x), model(x))
    assert relative_error(model.eval()(x), on_reference(model, x)) < 1e-5


def test_a_tensor_given_twice_does_not_tie_two_arguments():
    x, other, (w, b) = torch.randn(2, 3, 9), torch.randn(2, 3, 9), layer(3, 3)
    planned(pf.ops.mlp, x, w, b, w, b, x, b)
    arguments = x, w, b, *layer(3, 3), other, torch.randn(3)
    assert torch.equal(pf.ops.mlp(*arguments), unplanned(pf.ops.mlp, *arguments))


def test_settings_and_layouts_have_plans_of_their_own(set_threads):
    x, weight = operands(2, 3, 3, (8, 8), (4, 3), block=False)
    shifted = torch.empty(x.numel() + 1)[1:].view_as(x)

    def plan(x=x):
        return plans.find(torch.add, (x, weight)).__self__

    assert plan() is plan(x.clone())
    found = [plan(), plan(shifted), plan(x.mT), plan(x[:1]), plan(x.half())]
    with pf.ops.instruction_set("baseline"):
        found.append(plan())
    with pf.backend("cpu"):
        found.append(plan())
    torch.set_float32_matmul_precision("high")
    try:
        found.append(plan())
    finally:
        torch.set_float32_matmul_precision("highest")
    set_threads(torch.get_num_threads() + 1)
    assert len({*found, plan()}) == 9


def test_a_mode_still_sees_the_ops():
    model, x = small_fno().requires_grad_(False), torch.randn(2, 2, 8, 8)
    expected = planned(model, x)(x)
    with Calls() as calls:
        assert torch.equal(model(x), expected)
    assert "picp_fast::mlp.activated" in calls.names


def test_gradients_without_memory_of_their_own():
    """The gradient of `sgn` is a zero tensor with no storage, and that of `sum` has no strides."""
    model, x = small_fno(), torch.randn(2, 2, 8, 8)
    for _ in range(3):
        (gradient,) = torch.autograd.grad(model(x).sgn().sum(), model.lift.weight)
        assert (gradient == 0).all()
        (gradient,) = torch.autograd.grad(model(x).sum(), model.lift.weight)
    expected = torch.autograd.grad(on_reference(model, x).sum(), model.lift.weight)[0]
    assert relative_error(gradient, expected) < 1e-5


def test_plans_under_checkpoints_autocast_and_threads():
    model, inputs = small_fno(), torch.randn(8, 2, 2, 64, 48)
    expected = [unplanned(gradients, model, x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(partial(gradients, model), inputs))
    recomputed = copy.copy(model)
    recomputed.forward = partial(checkpoint, model, use_reentrant=False)
    actual[0] = gradients(recomputed, inputs[0])
    with torch.autocast("cpu"):
        y = model(inputs[1])
    actual[1] = torch.autograd.grad(y.square().sum(), list(model.parameters()))
    assert all(all(map(torch.equal, *pair)) for pair in zip(actual, expected, strict=True))


def test_a_weight_changed_before_the_backward_pass_is_refused():
    model, x = small_fno(), torch.randn(2, 2, 8, 8)
    y = planned(model, x)(x)
    with torch.no_grad():
        model.blocks[1].spectral.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_tensor_is_freed_after_its_last_use():
    alive, counts = weakref.WeakSet(), []

    def kernel(x, out):
        alive.add(out.untyped_storage())
        counts.append(len(alive))
        torch.add(x, 1, out=out)

    def chain(x):
        for _ in range(4):
            recording.step(kernel, x, out := memory.empty(x.shape, x))
            x = out
        return x

    for _ in range(3):
        assert (plans.run(chain, [torch.zeros(1 << 16)]) == 4).all()
    assert counts == [1, 2, 2, 2] * 3


@pytest.mark.parametrize("read", [float, lambda x: x.item(), lambda x: x.tolist()[0], lambda x: 2 * bool(x)])
def test_a_pass_that_reads_values_is_never_replayed(read):
    def function(x):
        return x * read(x)

    assert [plans.run(function, [torch.tensor([x])]).item() for x in (0.0, 0.0, 2.0)] == [0, 0, 4]


def test_the_benchmark_counts_a_cards_launches(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    code = "from bench import host; host.race = lambda runs, _: dict.fromkeys(runs, 1); host.main()"
    rows = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[1:]
    assert [int(row.split()[-2]) for row in rows] == [3, 5, 18, 44]
