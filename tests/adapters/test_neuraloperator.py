import copy
import io
import random

import pytest
import torch

import picp_fast as pf
from tests.adapters.support import assert_all_replaced, assert_same, entry
from tests.support import relative_error

models = pytest.importorskip("neuralop.models")
from neuralop.layers.spectral_convolution import SpectralConv  # noqa: E402


def spectral_options(rng, axes):
    modes = [rng.randint(2, 9) for _ in range(axes)]
    return modes, {
        "factorization": rng.choice([None, None, "tucker", "cp", "tt"]),
        "implementation": rng.choice(["factorized", "reconstructed"]),
        "separable": axes > 1 and rng.random() < 0.25,
        "max_n_modes": [m + rng.randint(0, 3) for m in modes] if rng.random() < 0.3 else None,
        "rank": 0.8,
    }


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(90))
def test_random_layers(seed):
    rng, axes = random.Random(seed), 1 + seed % 3
    modes, options = spectral_options(rng, axes)
    layer = SpectralConv(
        3,
        3 if options["separable"] else 2,
        modes,
        bias=rng.random() < 0.7,
        fft_norm=rng.choice(["forward", "backward", "ortho"]),
        resolution_scaling_factor=rng.choice([None, None, 0.5, 1.5, 2]),
        **options,
    )
    fast = pf.accelerate(layer, strict=True)
    assert_same(fast, layer, torch.randn(2, 3, *[rng.randint(4, 13) for _ in range(axes)]))


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(30))
def test_random_models(seed):
    rng, axes = random.Random(seed), 1 + seed % 3
    modes, options = spectral_options(rng, axes)
    skips = ["linear", "identity", "soft-gating"]
    padding = rng.choice([None, 0.2])  # which neuraloperator cannot combine with resizing per layer
    model = models.FNO(
        modes,
        2,
        3,
        hidden_channels=6,
        n_layers=2,
        norm=rng.choice([None, None, "group_norm", "instance_norm", "batch_norm"]),
        use_channel_mlp=rng.random() < 0.8,
        channel_mlp_dropout=rng.choice([0, 0, 0.2]),
        channel_mlp_skip=rng.choice(skips),
        fno_skip=rng.choice(["linear", *skips]),
        preactivation=rng.random() < 0.2,
        stabilizer=rng.choice([None, None, "tanh"]),
        domain_padding=padding,
        resolution_scaling_factor=None if padding else rng.choice([None, [2, 0.5]]),
        non_linearity=rng.choice([torch.nn.functional.gelu] * 3 + [torch.tanh]),
        **options,
    )
    fast = pf.accelerate(model, strict=True)
    assert_same(fast, model, torch.randn(2, 2, *[rng.randint(6, 11) for _ in range(axes)]))
    left = [reason for entry in pf.acceleration_report(fast) for reason in entry.left]
    assert set(left) <= {"has nothing to fuse"}


def test_default_model_is_fused_whole(device):
    model = models.FNO((4, 4), 1, 1, hidden_channels=8, n_layers=2).to(device)
    fast = pf.accelerate(model)
    assert_same(fast, model, torch.randn(2, 1, 9, 8, device=device))
    assert entry(fast, "lifting").replaced == entry(fast, "projection").replaced == ("mlp",)
    assert entry(fast, "fno_blocks").replaced == (
        "spectral + skip + gelu, mlp + residual + gelu",
        "spectral + skip, mlp + residual",
    )


def test_four_axes():
    model = models.FNO((2, 3, 2, 4), 1, 1, hidden_channels=4, n_layers=1)
    fast = pf.accelerate(model, strict=True)
    assert_same(fast, model, torch.randn(2, 1, 5, 4, 3, 6))
    assert entry(fast, "fno_blocks").replaced == ("spectral + skip, mlp + residual",)


def test_output_shape_and_changing_modes():
    model, x = models.TFNO((8, 8), 1, 1, hidden_channels=4, n_layers=2), torch.randn(1, 1, 12, 12)
    fast = pf.accelerate(model, strict=True)
    for modes in [(8, 8), (3, 4), (6, 6), (3, 4), (4, 2), (5, 5), (7, 3)]:
        model.n_modes = modes
        for shape in (None, (16, 9), None):
            assert relative_error(fast(x, output_shape=shape), model(x, output_shape=shape)) < 1e-5


def test_inside_other_models():
    model = models.UNO(
        1, 1, 4, lifting_channels=8, projection_channels=8, n_layers=3, uno_out_channels=[4, 6, 4],
        uno_n_modes=[[4, 4]] * 3, uno_scalings=[[1, 1], [0.5, 0.5], [2, 2]], channel_mlp_skip="linear",
    )  # fmt: skip
    fast = pf.accelerate(model, strict=True)
    assert_same(fast, model, torch.randn(2, 1, 12, 12))
    assert_all_replaced(fast)


def test_training_follows_the_original_and_checkpoints_load_both_ways():
    def losses(model):
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(30):
            optimizer.zero_grad()
            (loss := (model(x) - y).square().mean()).backward()
            optimizer.step()
            yield loss.item()

    def load(into, source):
        torch.save(source.state_dict(), file := io.BytesIO())
        into.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        assert relative_error(into(x), source(x)) < 1e-5

    x = torch.randn(4, 1, 12, 12)
    y, model = x.roll(1, 2) + x.square(), models.FNO((8, 8), 1, 1, hidden_channels=8)
    untrained, fast = copy.deepcopy(model), pf.accelerate(copy.deepcopy(model), strict=True)
    expected = list(losses(model))
    assert list(losses(fast)) == pytest.approx(expected, rel=1e-4)
    assert expected[-1] < 0.9 * expected[0]
    load(model, fast)
    load(fast, untrained)


def test_as_conv_module():
    from picp_fast.neuraloperator import SpectralConv as Ours

    model = models.FNO((4, 6), 1, 1, hidden_channels=4)
    fast = models.FNO((4, 6), 1, 1, hidden_channels=4, conv_module=Ours)
    fast.load_state_dict({name: value for name, value in model.state_dict().items() if name != "_metadata"})
    for candidate in (fast, copy.deepcopy(fast), pf.accelerate(fast)):
        assert_same(candidate, model, torch.randn(2, 1, 9, 10))
        assert_all_replaced(candidate)


def test_its_registry_of_models_is_left_alone():
    registered = dict(models.base_model.BaseModel._models)
    pf.accelerate(models.FNO((4, 4), 1, 1, hidden_channels=4))
    assert models.base_model.BaseModel._models == registered


@pytest.mark.parametrize("grid", [(9,), (8, 7), (5, 6, 4)])
def test_complex_data(grid):
    model = models.FNO((4,) * len(grid), 1, 1, hidden_channels=4, n_layers=2, complex_data=True)
    fast, x = pf.accelerate(model, strict=True), torch.randn(2, 1, *grid, dtype=torch.cfloat)
    assert_same(fast, model, x)
    assert_all_replaced(fast)
    assert "2 x synthesis + skip, 4 x mlp + residual" in entry(fast, "fno_blocks").replaced[1]
