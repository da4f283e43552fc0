"""No op waits for a GPU, and a bad coefficient still gets its error. A CPU plays the card."""

from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import picp_fast as pf
from picp_fast.ops import band, deferred
from tests.nn.support import gradients, small_fno

K = pf.Channel(0)
RESIDUALS = {
    "diffusion": lambda k, u: pf.Diffusion(K, 1.0)(k, u),
    "score": lambda k, u: pf.Diffusion(K, 1.0).score(k, u, u, 1.0),
    "robin": lambda k, u: pf.Diffusion(boundary=pf.Robin(K, 1.0), layout="node")(k, u),
    "elasticity": lambda k, u: pf.Elasticity(K)(k, torch.cat([u, u], 1)),
    "formula": lambda k, u: pf.Equation("d_dx(d_dx(u))", boundary=pf.Robin(K, 1.0))(k[..., 0], u[..., 0]),
    "burgers": lambda k, u: pf.Burgers(K, 0.1)(k[..., 0], u[..., 0]),
    "vorticity": lambda k, u: pf.Vorticity(K, 0.1)(k, u),
}
OTHERS = {
    "quantiles": lambda k, u: (pf.ops.kth_value(u, 3), pf.ops.kth_value(u, [1, 2], 0)),
    "band": lambda k, u: (band.bounds(u, u, k, k[:1]), band.band_sums(u - k, u + k, u, k, u > 0, None)),
    "model": lambda k, u: gradients(
        small_fno(width=2, layers=1, dropout=0.1).to(u.device), torch.cat([k, u], 1)
    ),
}
READS = {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "equal", "__bool__", "__int__", "__float__"}


class Reads(TorchFunctionMode):
    """The calls that would wait for a card."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if getattr(function, "__name__", None) in READS:
            self.names.append(function.__name__)
        return function(*arguments, **options or {})


@pytest.fixture
def card(monkeypatch):
    """A card on the portable path, which has finished its work once `card.is_done` is set."""
    card = SimpleNamespace(is_done=False)
    event = SimpleNamespace(record=lambda _: None, query=lambda: card.is_done, synchronize=lambda: None)
    monkeypatch.setattr(deferred, "applies", lambda _: not deferred._state.at_once)
    monkeypatch.setattr(torch.cuda, "Event", lambda: event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    with pf.backend("reference"):
        yield card


@pytest.fixture(params=["reference", "triton"])
def backend(request, card, monkeypatch):
    """On Triton no kernel runs, since the interpreter reads tensors itself."""
    if request.param == "triton":
        launch = pytest.importorskip("picp_fast.ops.launch")
        monkeypatch.setattr(launch, "launch", lambda *_, **__: None)
        monkeypatch.setattr(launch, "INTERPRETED", True)
        monkeypatch.setattr(pf.ops.dispatch, "modes_active", lambda: False)  # or an op would hide its reads
    with pf.backend(request.param):
        yield


def fields(device="cpu"):
    return 1 + torch.rand(2, 1, 5, 6, device=device), torch.randn(2, 1, 5, 6, device=device)


@pytest.mark.parametrize("name", RESIDUALS | OTHERS)
def test_no_op_reads_a_value(backend, name):
    function, (k, u) = (RESIDUALS | OTHERS)[name], fields()
    function(k, u)  # tables are built on the host
    with Reads() as reads:
        function(k, u)
    assert reads.names == []


def test_a_check_that_waits_is_seen_to_read(backend):
    with Reads() as reads, deferred.at_once():
        RESIDUALS["diffusion"](*fields())
    assert reads.names


@pytest.mark.parametrize("name", RESIDUALS)
def test_a_bad_coefficient_gives_nan_and_then_one_error(card, name):
    function, (k, u) = RESIDUALS[name], fields()
    bad = function(k * torch.tensor([1, -1]).view(2, 1, 1, 1), u)
    assert torch.equal(bad[0], function(k, u)[0])
    assert bad[1].isnan().any()
    card.is_done = True
    with pytest.raises(ValueError, match="must be positive and finite, but was not in an earlier call"):
        function(k, u)
    function(k, u), deferred.settle()


def test_code_that_waits_anyway_names_the_point_at_once(card):
    physics, (k, u) = pf.Diffusion(K, 1.0), fields()
    formula = pf.Equation("d_dx(d_dx(u))", boundary=pf.Robin(K, 1.0))
    x, y = -torch.rand(100, 1, 4, 4), torch.rand(100, 1, 4, 4)
    for call in [
        lambda: physics.solve(-k),
        lambda: physics.check(-k, u),
        lambda: physics.estimate_error(-k, u),
        lambda: formula.estimate_error(-k, u),
        lambda: pf.Vorticity(K, 0.1).check(-k, u),
        lambda: pf.ConformalPredictor(torch.sin, physics, method="picp", lam=1.0).calibrate(x, y),
        lambda: pf.train(torch.nn.Conv2d(1, 1, 1), x, y, physics=physics, progress=False),
    ]:
        with pytest.raises(ValueError, match="must be positive and finite, but is -"):
            call()
        deferred.settle()


def test_training_names_a_bad_coefficient_past_its_probes(card):
    x, y = 1 + torch.rand(12, 1, 4, 4), torch.rand(12, 1, 4, 4)
    x[-1] *= -1
    with pytest.raises(ValueError, match="coefficient must be positive"):
        pf.train(torch.nn.Conv2d(1, 1, 1), x, y, physics=pf.Diffusion(K), epochs=1, progress=False)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("name", [*RESIDUALS, "quantiles", "band"])
def test_torch_sees_no_wait_on_a_gpu(name, request):
    function, (k, u) = (RESIDUALS | OTHERS)[name], fields("cuda")
    function(k, u)
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    function(k, u)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["diffusion", "elasticity"])
def test_a_gpu_raises_in_a_later_call(name):
    function, (k, u) = RESIDUALS[name], fields("cuda")
    assert function(-k, u).isnan().any()
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="in an earlier call"):
        function(k, u)
