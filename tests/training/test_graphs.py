"""`cuda_graph=True` trains as the plain loop does."""

import copy
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import picp_fast as pf
from picp_fast.training import graphs
from tests.support import relative_error


def test_it_needs_a_gpu():
    x = torch.rand(4, 1, 8)
    with pytest.raises(ValueError, match=r"cuda_graph=True needs .* GPU"):
        pf.train(pf.FNO(1, 1, 2, width=2), x, x, cuda_graph=True, progress=False)


def test_each_batch_gets_its_own_losses_and_gradients(monkeypatch):
    """A stand-in for a graph, which writes to the same tensors in each replay as a real one does."""
    weight, captures = torch.nn.Parameter(torch.ones(())), []

    def step(indices):
        weight.grad = indices.sum()
        return 2 * indices

    def capture(self, indices):
        losses, gradient = torch.empty_like(indices), torch.empty(())
        graph = SimpleNamespace(replay=lambda: (losses.copy_(2 * indices), gradient.copy_(indices.sum())))
        captures.append(len(indices))
        return graphs._Captured(graph, indices, losses, [gradient])

    for name in "Stream", "stream", "device", "synchronize":
        monkeypatch.setattr(torch.cuda, name, lambda *_: nullcontext())
    monkeypatch.setattr(graphs.GraphedStep, "_capture", capture)
    graphed, batches = graphs.GraphedStep(step, [weight], weight.device), []
    for _ in range(3):
        batches += torch.rand(5).split(2)
    results = [(graphed(indices), weight.grad.item()) for indices in batches]
    assert captures == [2, 1]
    for indices, (losses, gradient) in zip(batches, results, strict=True):
        assert torch.equal(losses, 2 * indices)
        assert gradient == indices.sum()


@pytest.mark.gpu
@pytest.mark.parametrize("physics", [None, pf.Diffusion(pf.Channel(0), 1.0)], ids=["data", "physics"])
def test_graphs_give_the_plain_loops_result(physics):
    x, y = 1 + torch.rand(22, 1, 16, 16), torch.rand(22, 1, 16, 16)
    model = pf.FNO(1, 1, (4, 4), width=8, dropout=0.1)
    options = {"physics": physics, "epochs": 5, "batch_size": 8, "device": "cuda", "progress": False}
    plain, graphed = (
        pf.train(copy.deepcopy(model), x[4:], y[4:], validation=(x[:4], y[:4]), cuda_graph=graph, **options)
        for graph in (False, True)
    )
    assert graphed.history.losses == pytest.approx(plain.history.losses, rel=1e-5)
    assert relative_error(graphed(x.cuda()), plain(x.cuda())) < 1e-5
