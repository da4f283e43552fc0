import copy
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import picp_fast as pf
from bench import peers
from tests.nn.support import gradients, lively, small_fno
from tests.support import assert_matches_reference, operators_run, relative_error


def test_default_has_the_papers_parameter_count():
    model = pf.FNO(1, 1, modes=(12, 12))
    counts = [p.numel() // (2 if "spectral" in name else 1) for name, p in model.named_parameters()]
    assert sum(counts) == 1_188_353


@pytest.mark.parametrize(
    ("grid", "padding"), [((19,), 0), ((9, 8), 0), ((8, 7), 3), ((6, 7, 8), 2), ((6, 5, 7, 6), 1)]
)
def test_is_the_classic_model(grid, padding):
    model = small_fno(modes=(3,) * len(grid), padding=padding).double()
    x = torch.randn(2, 2, *grid, dtype=torch.float64)
    assert relative_error(model(x), peers.ClassicFNO(model)(x)) < 1e-13


def test_is_neuraloperators_model():
    model, x = small_fno(modes=(3, 4)), torch.randn(2, 2, 10, 9)
    assert relative_error(model(x), peers.neuraloperator_fno(model)(x)) < 1e-5


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ((37,), {"modes": 5, "coordinates": False, "layers": 1}),
        ((11, 7), {"padding": 2}),
        ((5, 5), {"modes": (12, 12)}),
        ((4, 5, 6), {"modes": (2, 2, 2), "width": 3}),
        ((3, 2, 4, 5), {"modes": (1, 2, 1, 2), "width": 2}),
        ((3, 5), {"factorized": True, "width": 2}),
    ],
)
def test_matches_reference(device, grid, options):
    model = small_fno(**options)
    names, parameters = zip(*model.named_parameters(), strict=True)

    def function(x, *values):
        return functional_call(model, dict(zip(names, values, strict=True)), x)

    assert_matches_reference(function, [torch.randn(2, 2, *grid), *parameters], device)


def test_the_kernels_run_and_no_fft_does(device):
    model, x = small_fno().to(device), torch.randn(2, 2, 8, 8, device=device)
    ran = set(operators_run(gradients, model, x))
    assert {f"picp_fast::{op}{way}" for op in ("spectral_conv", "mlp") for way in ("", "_backward")} <= ran
    assert not [name for name in ran if "fft" in name or "gelu" in name or "einsum" in name]


def test_the_same_input_gives_the_same_bits(device):
    interpreted = device.type == "cpu" and pf.ops.dispatch.choose(torch.ones(1)) == "triton"
    size = 12 if interpreted else 70
    model, x = small_fno().to(device), torch.randn(3, 2, size, size, device=device)
    assert torch.equal(model(x), model(x))
    assert all(map(torch.equal, gradients(model, x), gradients(model, x)))


def test_second_derivatives_in_float32(device):
    model = small_fno()

    def penalty_gradients(model, x):
        x = x.detach().requires_grad_()
        # Applied twice, so that the second input depends on the weights.
        (slope,) = torch.autograd.grad(model(model(x)[:, :2]).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    x = torch.randn(1, 2, 8, 8)
    actual = penalty_gradients(copy.deepcopy(model).to(device), x.to(device))
    with pf.backend("reference"):
        expected = penalty_gradients(model.double(), x.double())
    assert max(map(relative_error, actual, expected)) < 1e-5


def test_forward_mode_and_vmap():
    model, (x, tangent) = small_fno(), torch.randn(2, 3, 2, 8, 8)
    exact, step = copy.deepcopy(model).double(), 1e-6 * tangent.double()
    expected = (exact(x + step) - exact(x - step)) / 2e-6
    assert relative_error(torch.func.jvp(model, (x,), (tangent,))[1], expected) < 1e-5
    with torch.autograd.forward_ad.dual_level():
        dual = model(torch.autograd.forward_ad.make_dual(x, tangent))
        assert relative_error(torch.autograd.forward_ad.unpack_dual(dual).tangent, expected) < 1e-5
    assert relative_error(torch.vmap(model)(x[:, None])[:, 0], model(x)) < 1e-5


def test_vectorized_jacobian():
    model, x = small_fno(), torch.randn(1, 2, 3, 3)
    jacobian = torch.autograd.functional.jacobian(model, x, vectorize=True)
    assert relative_error(jacobian, torch.func.jacrev(model)(x)) < 1e-5


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiles_to_one_graph_at_any_size(where):
    model = small_fno(padding=1).to(where)
    compiled = torch.compile(model, fullgraph=True)
    for shape in [(2, 2, 8, 8), (3, 2, 10, 9)]:  # the second makes the sizes symbolic
        x = torch.randn(shape, device=where)
        assert max(map(relative_error, gradients(compiled, x), gradients(model, x))) < 1e-5


@pytest.mark.parametrize("traced_with_gradients", [False, True])
def test_exported_model_runs_and_differentiates(traced_with_gradients):
    model, x = small_fno(), torch.randn(2, 2, 8, 8)
    with torch.set_grad_enabled(traced_with_gradients):
        exported = torch.export.export(model, (x,)).module()
    assert relative_error(exported(x), model(x)) < 1e-5
    assert max(map(relative_error, gradients(exported, x), gradients(model, x))) < 1e-5


def test_checkpointing_inference_mode_and_threads():
    model, x = small_fno(), torch.randn(2, 2, 150, 40)
    with torch.inference_mode():
        first = model(x)  # makes the tables that training then uses
    recomputed = checkpoint(model, x, use_reentrant=False).square().sum()
    assert all(
        map(torch.equal, torch.autograd.grad(recomputed, list(model.parameters())), gradients(model, x))
    )
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, first) for y in pool.map(model, [x] * 16))


def test_outputs_can_be_changed_in_place():
    layer, x = lively(pf.SpectralConv(2, 2, (3, 3))), torch.randn(2, 2, 128, 128)
    assert torch.equal(
        *gradients(nn.Sequential(layer, nn.ReLU(inplace=True)), x),
        *gradients(nn.Sequential(layer, nn.ReLU()), x),
    )


@pytest.mark.parametrize(
    ("grid", "modes"), [((1100,), (20,)), ((600,), (300,)), ((9, 70), (6, 4)), ((5, 4, 3, 6), (2,) * 4)]
)
def test_inference_reuses_the_blocks_memory(grid, modes):
    model, x = small_fno(modes=modes, layers=3), torch.randn(2, 2, *grid)
    with torch.no_grad():
        y = model(x)
        assert operators_run(model, x).count("picp_fast::spectral_conv_") == 2
    assert torch.equal(y, model(x))


@pytest.mark.parametrize("way", ["hook", "pre-hook", "global hook", "dropout's hook", "wrapper", "patch"])
def test_fields_that_a_user_keeps_are_not_overwritten(way, request):
    model, kept = small_fno(layers=3, dropout=0.1).eval(), []

    def keep(*arguments):
        field = arguments[-1][0] if isinstance(arguments[-1], tuple) else arguments[-1]
        kept.append((field, field.clone()))

    class Wrapper(nn.Sequential):
        def forward(self, x):
            return keep(x) or super().forward(x)

    block, forward = model.blocks[1], model.blocks[1].forward
    {
        "hook": lambda: block.register_forward_hook(keep),
        "pre-hook": lambda: block.register_forward_pre_hook(keep),
        "global hook": lambda: request.addfinalizer(
            nn.modules.module.register_module_forward_hook(keep).remove
        ),
        "dropout's hook": lambda: block.dropout.register_forward_hook(keep),
        "wrapper": lambda: model.blocks.add_module("1", Wrapper(block)),
        "patch": lambda: setattr(block, "forward", lambda x: keep(x) or forward(x)),
    }[way]()
    with torch.no_grad():
        model(torch.randn(1, 2, 8, 8))
    assert kept
    assert all(torch.equal(*pair) for pair in kept)


def test_empty_batch(device):
    model = small_fno().to(device)
    x = torch.ones(0, 2, 8, 8, device=device)
    assert model(x).shape == (0, 3, 8, 8)
    assert all((gradient == 0).all() for gradient in gradients(model, x))


def test_meta_device():
    with torch.device("meta"):
        assert small_fno()(torch.ones(2, 2, 8, 8)).shape == (2, 3, 8, 8)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_autocast(device, dtype, tolerance):
    """The tolerances are a few roundings to the type. Half-precision cuFFT would refuse this grid."""
    model, x = small_fno(modes=(2, 2, 2)).to(device), torch.randn(1, 2, 5, 5, 10, device=device)
    with torch.autocast(device.type, dtype):
        y = model(x)
    assert y.dtype == (dtype if device.type == "cuda" else torch.float32)
    assert relative_error(y, model(x)) < tolerance
    actual = torch.autograd.grad(y.float().square().sum(), list(model.parameters()))
    assert max(map(relative_error, actual, gradients(model, x))) < tolerance


def test_half_precision_model(device):
    model, x = small_fno().to(device).half(), torch.randn(1, 2, 8, 8, device=device).half()
    y, actual = model(x), gradients(model, x)
    assert y.dtype == torch.float16
    assert relative_error(y, model.float()(x.float())) < 3e-3
    assert max(map(relative_error, actual, gradients(model, x.float()))) < 3e-3


def test_dropout_acts_only_in_training():
    model, x = small_fno(dropout=0.5), torch.randn(2, 2, 8, 8)
    plain = small_fno()
    plain.load_state_dict(model.state_dict())
    assert relative_error(model(x), plain(x)) > 1e-2
    assert torch.equal(model.eval()(x), plain(x))


def test_layers_know_whether_their_weights_were_loaded():
    model = small_fno()
    model.load_state_dict({"blocks.1.spectral.weight": model.blocks[0].spectral.weight}, strict=False)
    assert [block.spectral.weights_were_loaded for block in model.blocks] == [False, True]


def test_config_and_state_rebuild_the_model():
    model, x, file = small_fno(padding=2, coordinates=False), torch.randn(1, 2, 8, 8), io.BytesIO()
    torch.save(model.state_dict(), file)
    rebuilt = pf.FNO(**json.loads(json.dumps(model.config)))
    rebuilt.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(rebuilt.double().float()(x), model(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"modes": (1, 2, 3, 4, 5)}, ValueError, "one to four axes"),
        ({"modes": (4, 0)}, ValueError, "modes must be an integer of at least 1"),
        ({"modes": (4.0, 4.0)}, ValueError, "modes must be an integer"),
        ({"width": 0}, ValueError, "width must be an integer of at least 1"),
        ({"layers": 0}, ValueError, "layers must be an integer of at least 1"),
        ({"padding": -1}, ValueError, "padding must be an integer of at least 0"),
        ({"padding": 8.0}, ValueError, "a fraction of each axis from 0.0 to 1.0"),
        ({"padding": (4, 4)}, ValueError, "a sequence of 2 such fractions"),
        ({"padding": (0.1,)}, ValueError, "a sequence of 2 such fractions"),
        ({"padding": float("nan")}, ValueError, "padding must be a fraction"),
        ({"dropout": 1}, ValueError, r"dropout in \[0, 1\)"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        small_fno(**options)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(1, 8, 8, 2), ValueError, r"\(batch, 2, n1, n2\), channels first"),
        (torch.ones(2, 8, 8), ValueError, r"got \(2, 8, 8\)"),
        (torch.ones(1, 2, 8, 8).double(), TypeError, "torch.float32, like the weights"),
        (torch.ones(1, 2, 8, 8).bool(), TypeError, "floating-point input, got torch.bool"),
        (torch.ones(1, 2, 8, 8).cfloat(), TypeError, "floating-point input, got torch.complex64"),
        (torch.ones(1, 2, 8, 8, device="meta"), ValueError, "input on cpu"),
        (torch.ones(1, 2, 8, 8).to_sparse(), TypeError, "dense"),
    ],
)
def test_bad_input(x, error, message):
    with pytest.raises(error, match=message):
        small_fno()(x)
