from dataclasses import replace

import pytest
import torch

from bench.paper import ARCHITECTURES, PRESETS
from bench.paper.folder import Folder
from bench.paper.solvers import cole_hopf_by_fft


def reach(model, size):
    """The points on which the middle of the output depends."""
    x = torch.randn(1, 1, size, size, dtype=torch.float64, requires_grad=True)
    model.double()(x)[0, 0, size // 2, size // 2].backward()
    return x.grad[0, 0] != 0


@pytest.mark.parametrize(("dilations", "across"), [([1, 1], 9), ([1, 2], 13)])
def test_the_cnn_sees_a_square(dilations, across):
    assert reach(ARCHITECTURES["cnn"](1, 1, (16, 16), 4, dilations), 16).sum() == across**2


def test_a_message_moves_one_edge_in_a_step():
    distance = (torch.arange(9) - 4).abs()
    model = ARCHITECTURES["meshgraphnet"](1, 1, (9, 9), width=8, steps=3)
    assert torch.equal(reach(model, 9), distance[:, None] + distance <= 3)


def test_shifts_pass_the_messages_of_a_list_of_edges():
    model = ARCHITECTURES["meshgraphnet"](1, 1, (3, 4), width=8, steps=2).double()
    x = torch.randn(1, 1, 3, 4, dtype=torch.float64)
    points = torch.cartesian_prod(torch.arange(3.0), torch.arange(4.0)).double()
    senders, receivers = (torch.cdist(points, points, p=1) == 1).nonzero().T
    nodes = model.node_encoder(torch.cat([x.view(12, 1), 2 * points / points[-1] - 1], 1))
    edges = model.edge_encoder(points[senders] - points[receivers])
    for edge_update, node_update in zip(model.edge_updates, model.node_updates, strict=True):
        edges = edges + edge_update(torch.cat([edges, nodes[senders], nodes[receivers]], 1))
        incoming = torch.zeros_like(nodes).index_add(0, receivers, edges)
        nodes = nodes + node_update(torch.cat([nodes, incoming], 1))
    torch.testing.assert_close(model(x).view(12, 1), model.decoder(nodes))


def test_deeponet_s_fields_lie_in_the_span_of_its_trunk():
    model = ARCHITECTURES["deeponet"](1, 1, (16, 16), width=4, basis=3).double()
    fields = model(torch.randn(10, 1, 16, 16, dtype=torch.float64))
    assert torch.linalg.matrix_rank(fields.flatten(1)) == 3


def test_cole_hopf_by_fft_is_right_at_high_viscosity_only(tmp_path):
    folder = Folder(tmp_path, torch.device("cpu"))
    few = {"resolution": 64, "test_fields": 15, "calibration_fields": 0}
    smooth, shock = (
        cole_hopf_by_fft(folder, replace(PRESETS["smoke"].main_job(f"burgers-{regime}"), **few))
        for regime in ("smooth", "shock")
    )
    assert smooth["median_error"] < 1e-5
    assert shock["median_error"] > 1
