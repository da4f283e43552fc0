import numpy as np
import pytest
import torch

from picp_fast.conformal.engine.table import Table


def test_batches_join_in_order_of_id_in_the_widest_type():
    table = Table()
    table.append(np.array([5, 1]), {"a": torch.tensor([[5], [1]])})
    table.append(np.array([1, 3]), {"a": torch.tensor([[9.0], [3.5]])})
    table.append(np.array([0]), {"a": torch.tensor([[0]])})
    assert table.joined()["a"].tolist() == [[0], [1], [3.5], [5]]
    with pytest.raises(ValueError, match="needs all samples on one grid"):
        table.append(np.array([7]), {"a": torch.ones(1, 2)})


def test_it_keeps_no_allocation_for_each_batch():
    table, values = Table(), torch.arange(1000.0).view(-1, 1).split(1)
    with torch.profiler.profile(profile_memory=True) as profile:
        for index, value in enumerate(values):
            table.append(np.array([index]), {"a": value})
    assert 0 < sum(event.self_cpu_memory_usage > 0 for event in profile.events()) < 12
    assert torch.equal(table.joined()["a"], torch.cat(values))
