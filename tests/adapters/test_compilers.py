"""Accelerated models under torch.compile, torch.export, torch.jit.trace and torch.onnx.export."""

import pytest
import torch
from torch import nn

import picp_fast as pf
from bench import designs, peers
from bench.layers import Shape
from tests.adapters.support import Block, assert_same, edited, ran_fft, sample
from tests.support import needs_trace, relative_error

BATCH = ({0: torch.export.Dim("batch")},)


@pytest.fixture(params=["neuraloperator", "classic"])
def model(request):
    if request.param == "classic":
        return peers.ClassicFNO(pf.FNO(4, 1, (3, 3), width=4, layers=1)).eval()
    return pytest.importorskip("neuralop.models").FNO((4, 4), 4, 1, hidden_channels=4, n_layers=1).eval()


@pytest.fixture
def compile_():
    """Like `torch.compile`, with the calls of each graph collected in `graphs`."""

    def backend(graph, inputs):
        compile_.graphs.append(" ".join(str(node.target) for node in graph.graph.nodes))
        return graph

    def compile_(model, **options):
        return torch.compile(model, backend=backend, **options)

    compile_.graphs = []
    yield compile_
    torch.compiler.reset()


def test_one_graph_holds_our_kernels(model, compile_):
    compiled = compile_(pf.accelerate(model), fullgraph=True)
    for batch in (2, 3):
        assert_same(compiled, model, sample(batch))
    assert all("picp_fast.spectral_conv" in graph and "fft" not in graph for graph in compile_.graphs)
    assert compile_.graphs


def test_one_graph_holds_the_truncated_transforms(compile_):
    model, x = designs.Conditioned(Shape(2, 4, (8, 8), 2), layers=1), torch.randn(2, 1, 8, 8)
    assert_same(compile_(pf.accelerate(model), fullgraph=True), model, x)
    (graph,) = compile_.graphs
    assert all(f"picp_fast.{op}" in graph for op in ("truncated_transform", "mode_product", "finish_block"))


def test_dynamic_shapes_run_on_our_kernels_outside_the_graph(compile_):
    block = Block()
    compiled = compile_(pf.accelerate(block))
    for batch in range(10, 16):
        assert_same(compiled, block, sample(batch, (16, 16)))
    assert not ran_fft(lambda: compiled(sample(16, (16, 16))))
    assert len(compile_.graphs) <= 3


def test_a_size_that_is_marked_dynamic_stays_so(compile_):
    block, x = Block(), sample()
    torch._dynamo.mark_dynamic(x, 0)
    with torch.no_grad():
        assert relative_error(compile_(pf.accelerate(block), fullgraph=True)(x), block(x)) < 1e-5


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_follows_changes(fullgraph, compile_):
    block = edited(Block, "forward", lambda self, x: Block.forward(self, x) * self.factors[0])
    block.factors = [1.0]
    model = nn.Sequential(block, nn.BatchNorm2d(4))
    compiled = compile_(pf.accelerate(model), fullgraph=fullgraph)
    for change in (
        model.train,
        model.eval,
        lambda: block.factors.insert(0, 2.0),
        lambda: model.append(nn.Tanh()),
    ):
        change()
        assert relative_error(compiled(x := sample()), model(x)) < 1e-5


@pytest.mark.filterwarnings(
    "ignore:The tensor attributes? self.positional_embedding"
)  # neuraloperator's cache
def test_export(model):
    program, x = (
        torch.export.export(pf.accelerate(model), (sample(2, (9, 8)),), dynamic_shapes=BATCH),
        sample(5, (9, 8)),
    )
    assert relative_error(program.module()(x), model(x)) < 1e-5
    assert not any(name in str(node.target) for node in program.graph.nodes for name in ("fft", "picp_fast"))


@needs_trace
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning:neuralop")
def test_trace(model):
    traced, x = torch.jit.trace(pf.accelerate(model), sample(2, (9, 8))), sample(5, (9, 8))
    assert relative_error(traced(x), model(x)) < 1e-5
    assert "aten::fft" not in str(traced.inlined_graph)


@pytest.mark.filterwarnings("ignore:The tensor attributes? self.positional_embedding")
def test_onnx(model):
    runtime = pytest.importorskip("onnxruntime")
    program = torch.onnx.export(
        pf.accelerate(model), (sample(2, (9, 8)),), dynamic_shapes=BATCH, verbose=False
    )
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    for x in (sample(1, (9, 8)), sample(5, (9, 8))):
        assert relative_error(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model(x)) < 1e-5
