import copy

import pytest
import torch

from tests.stand_in import DEVICE

FACTORIES = [
    lambda **where: torch.arange(1, 7, 2, **where),
    lambda **where: torch.tensor([[1.0, 2.0]], **where),
    lambda **where: torch.linspace(0, 1, 5, **where),
    lambda **where: torch.full((2, 3), 1.5, **where).unsqueeze_(0),
    lambda **where: torch.eye(3, **where)[torch.tensor([2, 0])] * torch.tensor(2.0, dtype=torch.float64),
    lambda **where: torch.as_tensor(torch.ones(2).double(), dtype=torch.float32, **where),
]


@pytest.mark.parametrize("make", FACTORIES)
def test_tensors_are_made_on_it_and_come_back(make):
    tensor = make(device=DEVICE)
    assert tensor.device == DEVICE
    assert torch.equal(tensor.cpu(), make())
    assert tensor.tolist() == make().tolist()
    assert tensor.sum().item() == make().sum()


def test_views_share_memory_and_modules_train():
    x = torch.zeros(2, 3, device=DEVICE)
    x[0] = 1
    x[1, 1:].add_(2)
    assert x.tolist() == [[1, 1, 1], [0, 2, 2]]
    layer = copy.deepcopy(torch.nn.Linear(3, 1).to(DEVICE))
    layer(x).sum().backward()
    assert layer.weight.grad.tolist() == [[1, 3, 3]]
    before = layer.bias.item()
    torch.optim.SGD(layer.parameters(), lr=1).step()
    assert layer.bias.item() == pytest.approx(before - 2)


@pytest.mark.parametrize(
    "wide",
    [
        lambda x: x.double(),
        lambda x: x.sum(dtype=torch.float64),
        lambda x: x.cpu().double().to(DEVICE),
        lambda x: torch.tensor([1.0], dtype=torch.float64, device=DEVICE),
    ],
)
def test_float64_is_refused(wide):
    with pytest.raises(TypeError, match=r"no torch\.float64"):
        wide(torch.ones(2, device=DEVICE))


@pytest.mark.parametrize(
    "mixed",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.cat([torch.ones(2), x]),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.zeros(()).add_(x.sum()),
    ],
)
def test_cpu_tensors_are_refused(mixed):
    with pytest.raises(RuntimeError, match="device"):
        mixed(torch.ones(2, device=DEVICE))
