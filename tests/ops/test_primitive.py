"""Every way to differentiate or batch the layers, on the kernels, against the float64 reference."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd import functional as legacy
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import picp_fast as pf
from picp_fast.ops import mlp, spectral_conv
from tests.ops.support import layer, operands
from tests.support import operators_run, relative_error


def network(x, weight, skip, bias, w1, b1, w2, b2):
    h = spectral_conv(x, weight, skip, bias, gelu=True)
    return spectral_conv(mlp(h, w1, b1, w2, b2, x, bias, gelu=True), weight, output_shape=(2, 5))


def network_operands():
    return [*operands(1, 2, 2, (3, 4), (2, 2), block=True), *layer(2, 3), *layer(3, 2)]


def loss(*tensors):
    return network(*tensors).sin().sum()


EVERY = tuple(range(8))


def stack_of(tensor, dim=0):
    return torch.stack([tensor, tensor.cos(), -tensor], dim)


def reverse_three_times(*tensors):
    tensors = [t.requires_grad_() for t in tensors]
    value = loss(*tensors)
    for _ in range(3):
        gradients = torch.autograd.grad(value, tensors, create_graph=True)
        value = sum(gradient.square().mean() for gradient in gradients)
    return gradients


def along(function):
    return lambda *tensors: func.jvp(function, tensors, tuple(t.cos() for t in tensors))[1]


def duals_through_backward(*tensors):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(t.requires_grad_(), t.detach().cos()) for t in tensors]
        return [forward_ad.unpack_dual(g).tangent for g in torch.autograd.grad(loss(*duals), duals)]


def one_tangent_at_a_time(*tensors):
    def of(index):
        return lambda t: network(*tensors[:index], t, *tensors[index + 1 :])

    return [along(of(index))(tensors[index]) for index in EVERY]


def one_stack_at_a_time(*tensors):
    results = []
    for index, tensor in enumerate(tensors):
        dims = tuple(1 if at == index else None for at in EVERY)
        results.append(func.vmap(network, dims)(*tensors[:index], stack_of(tensor, 1), *tensors[index + 1 :]))
    return results


def per_sample_gradients(x, *parameters):
    return func.vmap(func.grad(loss, EVERY), (0, *[None] * 7))(stack_of(x), *parameters)


def batched_backward(x, *parameters):
    y = network(x.requires_grad_(), *parameters)
    return func.vmap(lambda g: torch.autograd.grad(y, x, g, retain_graph=True))(stack_of(y.detach()))


def in_x(transform, **options):
    return lambda x, *parameters: transform(lambda x: loss(x, *parameters), x, **options)


QUICK = {
    "reverse three times": reverse_three_times,
    "forward": along(network),
    "forward twice": along(along(network)),
    "forward over reverse": along(func.grad(loss, EVERY)),
    "reverse over forward": func.grad(along(loss), EVERY),
    "per-sample gradients": per_sample_gradients,
}
OTHERS = {
    "duals through backward": duals_through_backward,
    "one tangent at a time": one_tangent_at_a_time,
    "one stack at a time": one_stack_at_a_time,
    "an ensemble": lambda *tensors: func.vmap(network)(*map(stack_of, tensors)),
    "nested vmap": lambda x, *rest: func.vmap(func.vmap(lambda x: network(x, *rest)))(stack_of(stack_of(x))),
    "batched backward": batched_backward,
    "hessian": func.hessian(loss),
    "jacfwd twice": func.jacfwd(func.jacfwd(loss)),
    "jacrev twice": func.jacrev(func.jacrev(loss)),
    "vjp": lambda *tensors: func.vjp(network, *tensors)[1](network(*tensors)),
    "linearize": lambda *tensors: func.linearize(network, *tensors)[1](*[t.cos() for t in tensors]),
    "traced": lambda *tensors: make_fx(func.grad(loss))(*tensors)(*[t.cos() for t in tensors]),
    "vectorized hessian": in_x(legacy.hessian, vectorize=True),
    "the same, forward": in_x(legacy.hessian, vectorize=True, outer_jacobian_strategy="forward-mode"),
}


def assert_follows_reference(transform, device):
    tensors = network_operands()
    actual = tree_leaves(transform(*[t.to(device, copy=True) for t in tensors]))
    with pf.backend("reference"):
        expected = tree_leaves(transform(*[t.double() for t in tensors]))
    errors = [relative_error(a, e) for a, e in zip(actual, expected, strict=True)]
    assert max(errors) < 1e-5, errors


@pytest.mark.parametrize("name", QUICK)
def test_on_every_backend(device, name):
    assert_follows_reference(QUICK[name], device)


@pytest.mark.parametrize("name", OTHERS)
def test_rules_that_all_backends_share(name):
    with pf.backend("cpu"):
        assert_follows_reference(OTHERS[name], "cpu")


def test_functionalize_falls_to_the_reference():
    assert_follows_reference(func.functionalize(network), "cpu")


@pytest.mark.parametrize("name", ["reverse three times", "forward"])
def test_no_fft_runs(name):
    ran = operators_run(QUICK[name], *network_operands())
    assert any(operator.startswith("picp_fast::") for operator in ran)
    assert not [operator for operator in ran if "fft" in operator or "aten::gelu" in operator]


@pytest.mark.parametrize("missing", range(3))
def test_registration(missing):
    x, weight, skip, _ = operands(2, 3, 2, (6, 7), (4, 3), block=True)
    for op, factor, options in ("spectral_form", weight, [[]]), ("linear_form", skip, []):
        factors = [t.clone().requires_grad_() for t in (x, factor, torch.randn(2, 2, 6, 7))]
        shape, factors[missing] = list(factors[missing].shape), None
        arguments = (*factors, None, shape, *options, "cpu")
        assert set(torch.library.opcheck(getattr(torch.ops.picp_fast, op), arguments).values()) == {"SUCCESS"}
