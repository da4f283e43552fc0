"""Whatever works through a submodule's call works in the FNO, which stays fused elsewhere."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune

from tests.nn.support import small_fno
from tests.support import operators_run, relative_error

LINEAR = ["lift", "blocks.0.skip", "blocks.1.skip", "hidden", "output"]
LEAVES = [*LINEAR, "blocks.0.spectral", "blocks.1.spectral"]
X = torch.randn(2, 2, 8, 6)


def by_calls(model, x):
    """The FNO as a textbook has it, with a quarter of padding. It calls every layer."""

    def linear(layer, h):
        return layer(h.movedim(1, -1)).movedim(-1, 1)

    axes = torch.meshgrid([torch.arange(n) / n for n in x.shape[2:]], indexing="ij")
    h = linear(model.lift, torch.cat([x, torch.stack(axes).expand(len(x), -1, -1, -1)], 1))
    h = functional.pad(h, [0, 2, 0, 2])
    for block in model.blocks:
        h = block.spectral(h) + linear(block.skip, h)
        h = h if block is model.blocks[-1] else functional.gelu(h)
    return linear(model.output, functional.gelu(linear(model.hidden, h[..., :-2, :-2])))


def assert_same_training(model, other):
    """Results and gradients of `model(X)` and `other(X)`."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    results = [[y := f(X), *torch.autograd.grad(y.square().sum(), parameters)] for f in (model, other)]
    assert max(map(relative_error, *results)) < 1e-5
    with torch.no_grad():
        assert relative_error(model(X), results[1][0]) < 1e-5


def patched(module):
    forward = module.forward
    module.forward = lambda x: forward(x).tanh()


ATTACHMENTS = {
    "hook": lambda module: module.register_forward_hook(lambda _, __, y: 2 * y + 1),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, x: x[0].sin()),
    "backward hook": lambda module: module.register_full_backward_pre_hook(lambda _, g: (2 * g[0],)),
    "pruning": lambda module: prune.l1_unstructured(module, "weight", 0.5),
    "spectral_norm": nn.utils.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
    "parametrization": lambda module: parametrize.register_parametrization(module, "weight", nn.Tanh()),
    "patched forward": patched,
}


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")  # the lift's input needs no gradient
@pytest.mark.parametrize("name", LEAVES)
@pytest.mark.parametrize("attachment", ATTACHMENTS)
def test_what_is_attached_takes_effect(attachment, name):
    model = small_fno(padding=0.25)
    ATTACHMENTS[attachment](model.get_submodule(name))
    model(X)  # spectral_norm's iteration, and a stale weight for any who read it without a call
    with torch.no_grad():
        for parameter in model.eval().parameters():
            parameter.mul_(1.1)
    assert_same_training(model, lambda x: by_calls(model, x))


class Doubling(torch.Tensor):
    """A weight that brings its own product, as quantized ones do."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **options or {})
        return 2 * result if function is functional.linear else result


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.parametrize("replacement", ["wrapped", "no bias", "tensor subclass"])
def test_a_replaced_layer_is_called(replacement, name):
    model = small_fno(padding=0.25)
    layer = model.get_submodule(name)
    if replacement == "wrapped":
        model.set_submodule(name, nn.Sequential(layer, nn.Softsign()))
    elif replacement == "no bias":
        layer.bias = None
    else:
        weight = layer.weight.detach().as_subclass(Doubling)
        del layer.weight
        layer.weight = weight
    assert_same_training(model, lambda x: by_calls(model, x))


@pytest.mark.parametrize("index", [0, 1])
def test_a_wrapped_block_gets_the_lifted_field_alone(index):
    model, seen = small_fno(padding=0.25), []
    expected = model(X)
    model.blocks[index] = nn.Sequential(model.blocks[index])
    model.blocks[index].register_forward_pre_hook(lambda _, inputs: seen.extend(t.shape for t in inputs))
    assert relative_error(model(X), expected) < 1e-5
    assert seen == [(2, 6, 10, 8)]


def test_a_global_hook_sees_every_layer():
    model, seen = small_fno(dropout=0.1).eval(), []
    expected = model(X)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        assert relative_error(model(X), expected) < 1e-5
    assert set(seen) == set(model.modules()) - {model.blocks}


def test_only_the_layer_with_a_hook_leaves_its_kernel():
    model = small_fno(layers=3)
    fused = operators_run(model, X)
    with model.blocks[1].skip.register_forward_hook(lambda *_: None):
        ran = operators_run(model, X)
    assert [ran.count(name) for name in ("aten::linear", "aten::gelu", "picp_fast::mlp")] == [1, 1, 1]
    assert "aten::linear" not in fused
    assert operators_run(model, X) == fused


def test_peft_adapters_train_and_merge():
    peft = pytest.importorskip("peft")
    base = small_fno(padding=0.25)
    before = base(X)
    targets = ["lift", "skip", "hidden"]
    config = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=["output"], init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    assert_same_training(model, lambda x: by_calls(base, x))
    adapted = model(X)
    assert relative_error(adapted, before) > 0.1
    with model.disable_adapter():
        assert relative_error(model(X), before) < 1e-5
    merged = model.merge_and_unload()
    assert relative_error(merged(X), adapted) < 1e-5
    assert "aten::linear" not in operators_run(merged, X)


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")  # of any nn.Linear on more than two axes
@pytest.mark.parametrize("names", [LEAVES, ["blocks.0", "blocks.1"], []], ids=["leaves", "blocks", "root"])
def test_fully_sharded_layers_get_their_gradients(names, request):
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    request.addfinalizer(distributed.destroy_process_group)
    model, mesh = small_fno(padding=2), distributed.init_device_mesh("cpu", (1,))
    sharded = copy.deepcopy(model)
    for name in [*names, ""]:
        fully_shard(sharded.get_submodule(name), mesh=mesh)
    for each in model, sharded:
        each(X).square().sum().backward()
    for parameter, shard in zip(model.parameters(), sharded.parameters(), strict=True):
        assert relative_error(shard.grad.full_tensor(), parameter.grad) < 1e-5
