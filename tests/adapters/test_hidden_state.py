"""Whatever a module's Python reads or does, its accelerated form must read and do too."""

import contextvars
import copy
import dataclasses
import enum
import itertools
import logging
import os
import random
import threading
import time
import types
from collections import Counter, OrderedDict, deque
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import picp_fast as pf
from tests.adapters.support import Block, Layer, assert_same, edited, entry, sample
from tests.support import relative_error

FACTOR, CALLS = 1.0, 0
SETTINGS = types.ModuleType("settings")
SETTINGS.factor = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float = 1.0


@dataclasses.dataclass
class Options:
    factor: float = 1.0
    log: logging.Logger = dataclasses.field(default_factory=logging.getLogger)  # opaque, but never read


class Mode(enum.Enum):
    ONE, TWO = 1, 2


def scaled(factor, held=None):
    """A block whose result is multiplied by `factor(block)`, and which has the attribute `held`."""

    class Scaled(Block):
        shared = 1.0

        def forward(self, x):
            return super().forward(x) * factor(self)

    block = Scaled()
    block.held = held
    return block


def closure():
    value = 1.0

    def read():
        return value

    def write():
        nonlocal value
        value = 2.0

    return read, write


def with_default(factor=1.0):
    return factor


def set_held(value):
    return lambda block, _: setattr(block, "held", value)


def set_factor(block, _):
    block.held.factor = 2.0


CHANGES = {
    "number": (lambda: 1.0, lambda m: m.held, set_held(2.0)),
    "number to tensor": (lambda: 1.0, lambda m: m.held, set_held(torch.tensor(2.0))),
    "enum": (lambda: Mode.ONE, lambda m: m.held.value, set_held(Mode.TWO)),
    "dict": (lambda: {0: [1.0]}, lambda m: m.held[0][0], lambda m, _: m.held[0].insert(0, 2.0)),
    "order": (
        lambda: OrderedDict(a=1.0, b=2.0),
        lambda m: next(iter(m.held.values())),
        lambda m, _: m.held.move_to_end("a"),
    ),
    "set": (lambda: {1.0}, lambda m: max(m.held), lambda m, _: m.held.add(2.0)),
    "deque": (lambda: deque([1.0], 1), lambda m: m.held[-1], lambda m, _: m.held.append(2.0)),
    "slots": (Slotted, lambda m: m.held.factor, set_factor),
    "dataclass": (Options, lambda m: m.held.factor, set_factor),
    "namespace": (lambda: types.SimpleNamespace(factor=1.0), lambda m: m.held.factor, set_factor),
    "computed name": (Slotted, lambda m: getattr(m, "HELD".lower()).factor, set_factor),
    "new attribute": (Slotted, lambda m: getattr(m, "new", 1.0), lambda m, _: setattr(m, "new", 2.0)),
    "array": (lambda: np.ones(1), lambda m: float(m.held[0]), lambda m, _: m.held.fill(2)),
    "tensor": (lambda: torch.ones(1), lambda m: m.held, set_held(torch.full((1,), 2.0))),
    "tensor in place": (lambda: torch.ones(1), lambda m: m.held, lambda m, _: m.held.fill_(2)),
    "submodule": (nn.ReLU, lambda m: m.held(torch.ones(1)), set_held(nn.Tanh())),
    "submodule's setting": (
        lambda: nn.LeakyReLU(0.5),
        lambda m: m.held(-torch.ones(1)),
        lambda m, _: setattr(m.held, "negative_slope", 0.1),
    ),
    "parameter": (Slotted, lambda m: 1, lambda m, _: setattr(m.w, "bias", nn.Parameter(torch.ones(4)))),
    "no parameter": (Slotted, lambda m: 1, lambda m, _: setattr(m.w, "bias", None)),
    "submodule's forward": (
        Slotted,
        lambda m: 1,
        lambda m, _: setattr(m.w, "forward", lambda x: torch.conv2d(x, m.w.weight)),
    ),
    "closure": (closure, lambda m: m.held[0](), lambda m, _: m.held[1]()),
    "partial": (lambda: partial(max, [1.0]), lambda m: m.held(), lambda m, _: m.held.args[0].append(2.0)),
    "default": (
        Slotted,
        lambda m: with_default(),
        lambda _, patch: patch.setattr(with_default, "__defaults__", (2.0,)),
    ),
    "class": (Slotted, lambda m: m.shared, lambda m, _: setattr(m.__class__, "shared", 2.0)),
    "method": (Slotted, lambda m: 1, lambda _, patch: patch.setattr(Block, "forward", lambda m, x: m.w(x))),
    "torch's method": (
        Slotted,
        lambda m: 1,
        lambda _, patch: patch.setattr(nn.Conv2d, "forward", lambda m, x: torch.conv2d(x, m.weight)),
    ),
    "torch's function": (
        Slotted,
        lambda m: 1,
        lambda _, patch: patch.setattr(nn.functional, "gelu", torch.tanh),
    ),
    "global": (Slotted, lambda m: FACTOR, lambda _, patch: patch.setitem(globals(), "FACTOR", 2.0)),
    "Python module": (
        lambda: SETTINGS,
        lambda m: m.held.factor,
        lambda _, patch: patch.setattr(SETTINGS, "factor", 2.0),
    ),
}


@pytest.mark.parametrize(("held", "factor", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed_and_checked(held, factor, change, monkeypatch):
    block, x = scaled(factor, held()), sample()
    fast = pf.accelerate(block)
    before = fast(x)
    assert entry(fast, "").replaced
    change(block, monkeypatch)
    assert relative_error(block(x), before) > 1e-2
    assert_same(fast, block, x)
    assert not entry(fast, "").left


def numbers():
    yield from range(1, 99)


SOURCES = {
    "Random": (lambda: random.Random(0), lambda m: m.held.random()),
    "bound method": (lambda: random.Random(0).random, lambda m: m.held()),
    "NumPy generator": (lambda: np.random.default_rng(0), lambda m: m.held.random()),
    "RandomState": (lambda: np.random.RandomState(0), lambda m: m.held.rand()),
    "torch generator": (lambda: torch.Generator().manual_seed(0), lambda m: torch.rand(1, generator=m.held)),
    "count": (lambda: itertools.count(1), lambda m: next(m.held)),
    "cycle": (lambda: itertools.cycle([1, 1, 1, 1, 2]), lambda m: next(m.held)),
    "iterator": (lambda: iter(range(1, 99)), lambda m: next(m.held)),
    "generator": (numbers, lambda m: next(m.held)),
    "list": (lambda: list(range(99)), lambda m: m.held.pop()),
    "nested list": (lambda: {"seen": []}, lambda m: m.held["seen"].append(1) or len(m.held["seen"])),
    "Counter": (Counter, lambda m: m.held.update("a") or m.held["a"]),
    "attribute": (lambda: 0, lambda m: setattr(m, "held", m.held + 1) or m.held),
    "slot": (Slotted, lambda m: setattr(m.held, "factor", m.held.factor + 1) or m.held.factor),
    "array": (lambda: np.zeros(1), lambda m: float(np.add(m.held, 1, out=m.held)[0])),
    "tensor": (lambda: torch.zeros(1), lambda m: m.held.add_(1).clone()),
    "tensor's data": (
        lambda: torch.zeros(1),
        lambda m: setattr(m.held, "data", m.held + 1) or m.held.clone(),
    ),
    "reseeding": (lambda: 0, lambda m: torch.manual_seed(7) and torch.rand(1)),
}


@pytest.mark.parametrize(("held", "factor"), SOURCES.values(), ids=SOURCES)
def test_each_call_advances_a_source_once(held, factor):
    block, twin, x = scaled(factor, held()), scaled(factor, held()), sample()
    twin.load_state_dict(block.state_dict())
    fast = pf.accelerate(block)
    for _ in range(6):
        assert relative_error(fast(x), twin(x)) < 1e-5
    assert not entry(fast, "").replaced
    assert entry(fast, "conv").replaced == ("classic",)


def test_a_layer_that_drops_itself_at_random():
    layer = edited(Layer, "edit", lambda self, s: s * (self.generator.random() >= 0.1))
    layer.generator, expected = random.Random(0), random.Random(0)
    fast, x = pf.accelerate(layer), sample()
    assert [not fast(x).any() for _ in range(60)] == [expected.random() < 0.1 for _ in range(60)]


def test_the_world_outside(monkeypatch, tmp_path):
    path, local, variable = tmp_path / "factor", threading.local(), contextvars.ContextVar("factor")
    x, start = sample(), time.perf_counter()
    for factor, change in [
        (lambda m: float(os.environ["FACTOR"]), lambda value: monkeypatch.setenv("FACTOR", str(value))),
        (lambda m: float(path.read_text()), lambda value: path.write_text(str(value))),
        (lambda m: float(np.loadtxt(m.held)), lambda value: path.write_text(str(value))),
        (lambda m: getattr(local, "factor", 1), lambda value: setattr(local, "factor", value)),
        (lambda m: variable.get(1), variable.set),
    ]:
        block = scaled(factor, str(path))
        fast = pf.accelerate(block)
        for value in (1, 2):
            change(value)
            assert relative_error(fast(x), block(x)) < 1e-5
    fast = pf.accelerate(scaled(lambda m: time.perf_counter() - start))
    assert fast(x).norm() < fast(x).norm()


def test_each_call_prints_logs_and_counts_once(capsys, caplog, monkeypatch):
    def count(_):
        global CALLS
        CALLS += 1

    monkeypatch.setitem(globals(), "CALLS", 0)
    for effect in (lambda _: print("called"), lambda _: logging.getLogger().warning("called"), count):
        fast = pf.accelerate(scaled(lambda m, effect=effect: effect(m) or 1))
        for _ in range(5):
            fast(sample())
    assert (capsys.readouterr().out.count("called"), len(caplog.records), CALLS) == (5, 5, 5)


def test_only_lines_that_run_count():
    def factor(block):
        if block.held:
            print("called")
        return 1

    fast = pf.accelerate(scaled(factor, False), example=sample())
    assert entry(fast, "").replaced == ("spectral + skip + gelu",)


def test_a_stored_activation_is_the_real_one():
    def forward(self, x):
        self.last = Block.forward(self, x)
        return self.last

    fast = pf.accelerate(edited(Block, "forward", forward))
    for _ in range(3):
        assert fast(sample()) is fast.last


def test_a_buffer_that_is_replaced_in_each_call():
    block = scaled(lambda m: setattr(m, "steps", m.steps + 1) or m.steps)
    block.register_buffer("steps", torch.zeros(1))
    fast, twin, x = pf.accelerate(block, example=sample()), copy.deepcopy(block), sample()
    for _ in range(3):
        assert_same(fast, twin, x)
    assert block.steps == 3


def test_a_lazily_built_grid_delays_fusion_by_one_call():
    class Lazy(Block):
        grid = None

        def forward(self, x):
            if self.grid is None:
                self.grid = torch.from_numpy(np.linspace(0, 1, 8)).float()
            return super().forward(x + self.grid)

    block = Lazy()
    fast = pf.accelerate(block)
    assert_same(fast, block, sample())
    assert not entry(fast, "").replaced
    assert_same(fast, block, sample())
    assert entry(fast, "").replaced
