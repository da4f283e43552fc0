"""What a long-lived process meets: too little memory, ever new shapes, forks and Ctrl-C.

They change a process for good, or may hang it, so they run in one of their own.
"""

import faulthandler
import inspect
import math
import multiprocessing
import random
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import picp_fast as pf
from picp_fast.adapters.unfused import PointwiseKernels
from picp_fast.ops import dispatch, plans

if sys.platform != "linux":
    pytest.skip("reads /proc, forks and sets timers", allow_module_level=True)

import resource

MIB = 1 << 20
TASKS = Path("/proc/self/task")
DIFFUSION = pf.Diffusion(pf.Channel(0), 1.0)


@pytest.fixture(scope="module")
def apart():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, torch.set_num_threads, [2]) as process:
        yield lambda function: process.submit(unless_it_hangs, function).result()


def unless_it_hangs(function):
    faulthandler.dump_traceback_later(300, exit=True)  # the longest takes over a minute on a busy machine
    try:
        return function()
    finally:
        faulthandler.cancel_dump_traceback_later()


def memory_in_use():
    """The bytes that are mapped, and those that are resident."""
    return [int(pages) * resource.getpagesize() for pages in Path("/proc/self/statm").read_text().split()[:2]]


def calls_on(grid, batch=1):
    """A call of each op, by name."""
    d, (x, u) = len(grid), torch.rand(2, batch, 3, *grid) + 0.5
    weight, layers = torch.randn(3, 2, *[3] * d, 2), [torch.randn(s) for s in [(4, 3), 4, (2, 4), 2]]

    def gradient(function, x):
        return torch.autograd.grad(function(x := x.detach().requires_grad_()).square().sum(), x)[0]

    calls = {
        "spectral": partial(gradient, lambda x: pf.ops.spectral_conv(x, weight), x),
        "pointwise": partial(gradient, lambda x: pf.ops.mlp(x, *layers), x),
        "select": partial(pf.ops.kth_value, x, x.numel() // 2),
        "select columns": partial(pf.ops.kth_value, x, 2, 1),
        "diffusion": partial(gradient, partial(DIFFUSION, x), u[:, :1]),
        "differences": partial(pf.FiniteDifferences().laplacian, u),
        "multigrid": partial(DIFFUSION.estimate_error, x, u[:, :1]),
    }
    return calls | ({"elasticity": partial(pf.Elasticity(pf.Channel(0)), x, u[:, :d])} if d > 1 else {})


def run_out_of_memory():
    def with_room(room, call):
        limits = resource.getrlimit(resource.RLIMIT_AS)
        pf.ops.release_memory()
        resource.setrlimit(resource.RLIMIT_AS, (memory_in_use()[0] + room, limits[1]))
        try:
            return call()
        except (MemoryError, RuntimeError) as error:  # torch's own allocator raises the second
            return f"{type(error).__name__}: {error}"
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)

    messages = []
    for name, call in calls_on((64, 64, 96)).items():
        expected = call()
        for room in range(0, 24 * MIB, 3 * MIB):
            if isinstance(result := with_room(room, call), str):
                messages.append(result)
            else:
                assert torch.equal(result, expected), name
        assert torch.equal(call(), expected), name

    # There is room for the result, but not for the 100 MiB of scratch that each thread asks for.
    x, weight = torch.ones(1, 100_000, 512), torch.ones(1, 100_000)
    inside = with_room(16 * MIB, partial(pf.ops.linear, x, weight))
    assert (pf.ops.linear(x[:, :9], weight[:, :9]) == 9).all()
    return messages, inside


def test_running_out_of_memory_raises_and_later_calls_work(apart):
    messages, inside_threads = apart(run_out_of_memory)
    assert len(messages) > 4
    assert all("alloc" in message for message in messages)
    assert inside_threads == "MemoryError: std::bad_alloc"


def change_shapes():
    draw, resident = random.Random(0), []
    for _ in range(2):
        made = 0
        while made < 5000:
            grid = draw.choice([[draw.randint(4, 4000)], [draw.randint(4, 40), draw.randint(4, 400)]])
            calls = calls_on(grid, draw.randint(1, 2))
            if draw.random() < 0.8:  # planning its grids takes as long as all the others
                del calls["multigrid"]
            made += len([call() for call in calls.values()])
        resident.append(memory_in_use()[1])
    return resident


def test_ten_thousand_calls_with_changing_shapes_stop_growing(apart):
    half_way, at_the_end = apart(change_shapes)
    assert at_the_end - half_way < 16 * MIB


def vary_the_workers():
    torch.set_num_threads(12)
    try:
        samples, threads = [torch.ones(1, 1, rows, 1024) for rows in (512, 40, 512)], []
        for sample in samples:
            DIFFUSION(sample, sample)
            threads.append(set(TASKS.iterdir()))
        return threads[2] - threads[0]
    finally:
        torch.set_num_threads(2)


def test_small_and_large_calls_in_turn_start_no_threads(apart):
    assert not apart(vary_the_workers)


def share_the_work():
    def nanoseconds():
        return {task: int((task / "schedstat").read_text().split()[0]) for task in TASKS.iterdir()}

    x, weight = torch.ones(1, 256, 1 << 14), torch.ones(256, 256)  # torch's threads start here
    before = nanoseconds()
    for _ in range(3):
        pf.ops.linear(x, weight)
    after = nanoseconds()
    return sorted(after[task] - before[task] for task in before)[-2:], after.keys() - before.keys()


def test_the_kernels_run_on_the_threads_that_torch_has(apart):
    (second_busiest, busiest), started = apart(share_the_work)
    assert second_busiest > busiest / 10
    assert not started


class Results(torch.utils.data.Dataset):
    def __init__(self):
        self.calls = list(calls_on((48, 48, 48)).values())

    def __len__(self):
        return len(self.calls)

    def __getitem__(self, index):
        return self.calls[index]()


def fork():
    results, done = Results(), threading.Event()
    expected = list(map(results.__getitem__, range(len(results))))

    def keep_the_kernels_busy():
        while not done.is_set():
            DIFFUSION(field, field)

    field, busy = torch.ones(1, 1, 512, 512), threading.Thread(target=keep_the_kernels_busy)
    residual = DIFFUSION(field, field).numpy()
    busy.start()
    try:
        loader = torch.utils.data.DataLoader(results, None, num_workers=2, multiprocessing_context="fork")
        for actual, wanted in zip(loader, expected, strict=True):
            assert (actual - wanted).norm() <= 1e-5 * wanted.norm()
        # Unlike a DataLoader's worker, this one still asks for two threads.
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(int((DIFFUSION(field, field).numpy() != residual).any()))
        )
        child.start()
        child.join(20)
        child.kill()
        return child.exitcode
    finally:
        done.set()


def test_forked_workers_give_the_same_results(apart):
    assert apart(fork) == 0


def interrupt():
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # what Ctrl-C runs, on a precise timer
    field, lost = torch.ones(1, 1, 256, 256), 0
    calls = [*calls_on((200, 200)).values(), *[lambda: DIFFUSION(field, field).sum()] * 20]
    expected = [call() for call in calls]
    for attempt in range(20 * len(calls)):
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-4 * (2 + math.sin(attempt)))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                calls[attempt % len(calls)]()
            calls[0]()
            lost += 1
        except KeyboardInterrupt:
            pass
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):  # a single call of C++ that would never end
        DIFFUSION.solve(field.expand(2, -1, -1, -1), tolerance=1e-30, max_cycles=10**9)
    assert all(torch.equal(call(), wanted) for call, wanted in zip(calls, expected, strict=True))
    return lost


def test_ctrl_c_always_arrives_and_breaks_nothing(apart):
    assert apart(interrupt) == 0


def interrupt_everywhere():
    """A Ctrl-C at each place where Python looks for one: on entering a function, and after one in C."""

    def at_a_new_place(frame, event, _):
        code, place = frame.f_code, (frame.f_code, frame.f_lasti, event)
        # A generator that is being closed is entered too, but with no look.
        looks = event == "c_return" or (event == "call" and not code.co_flags & inspect.CO_GENERATOR)
        if looks and code.co_filename != __file__ and place not in places:
            places.add(place)
            raise KeyboardInterrupt

    def is_interrupted(call):
        plans.forget()
        call()
        known = len(places)
        try:
            sys.setprofile(at_a_new_place)
            call(), call()  # one is recorded, and one replayed
            sys.setprofile(None)
        except KeyboardInterrupt:
            return True
        assert len(places) == known, "the Ctrl-C was lost"
        return False

    places, x = set(), torch.ones(2, 3, 8)
    # Torch lifts a mode in Python for a function that is written in Python.
    unchecked_block = partial(PointwiseKernels().watch, torch.nn.functional.relu, x)
    for name, call in (calls_on((12, 12)) | {"unchecked block": unchecked_block}).items():
        expected = call()
        while is_interrupted(call):
            assert torch.is_grad_enabled(), name
            assert not dispatch.modes_active(), name
            assert torch.equal(call(), expected), name
    return len(places)


def test_ctrl_c_leaves_gradients_on_and_no_mode_behind(apart):
    assert apart(interrupt_everywhere) > 100
