"""A device like Apple's MPS: it has no float64, and its tensors do not mix with the CPU's.

Use `DEVICE` as any other: `x.to(DEVICE)`, `model.to(DEVICE)`, `torch.ones(3, device=DEVICE)`, `y.cpu()`.
Autograd works. Each tensor wraps a CPU tensor. The device's type is "lazy", which torch knows but leaves
without kernels, so nothing else in the process changes.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("lazy", 0)

aten = torch.ops.aten
_COPIES = aten._to_copy.default, aten.copy_.default
_INDEXING = aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default


class StandIn(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        if inner.dtype in (torch.float64, torch.complex128):
            raise TypeError(f"the stand-in device has no {inner.dtype}")
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        with torch.inference_mode(inner.is_inference()):
            self = cls._make_wrapper_subclass(cls, inner.shape, **layout, dtype=inner.dtype, device=DEVICE)
        self.inner = inner
        return self

    def __repr__(self):
        return f"StandIn({self.inner})"

    def __format__(self, specification):
        return format(self.inner, specification)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.inner.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, arguments=(), options=None):
        return _run(op, *arguments, **options or {})


def _run(op, /, *arguments, **options):
    checked = (arguments[0], *arguments[2:]) if op in _INDEXING else arguments  # indices may be on the CPU
    if op not in _COPIES and (
        any(map(_is_foreign, tree_leaves((checked, options)))) or _into_cpu(op, checked)
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {DEVICE} and cpu")
    leaves = options.get("device") is not None and options["device"].type != DEVICE.type
    if options.get("device") is not None and not leaves:
        options["device"] = torch.device("cpu")
    given = {id(_inner(t)): t for t in tree_leaves((arguments, options)) if isinstance(t, torch.Tensor)}
    arguments, options = tree_map_only(StandIn, _inner, (arguments, options))
    result = op(*arguments, **options)

    def wrapped(inner):
        if (outer := given.get(id(inner))) is None or not op._schema.is_mutable:
            return StandIn(inner)
        if outer is not inner and (outer.shape, outer.stride()) != (inner.shape, inner.stride()):
            outer.data = StandIn(inner)
        return outer

    return result if leaves else tree_map_only(torch.Tensor, wrapped, result)


def _inner(tensor):
    return tensor.inner if isinstance(tensor, StandIn) else tensor


def _is_foreign(value):
    """As on real devices, a CPU tensor with no axes counts as a number."""
    return isinstance(value, torch.Tensor) and not isinstance(value, StandIn) and value.ndim > 0


def _into_cpu(op, arguments):
    return op._schema.is_mutable and type(arguments[0]) is torch.Tensor


def _copy_from(source, target, non_blocking=False):
    _inner(target).copy_(_inner(source))
    return target


# Where no tensor is on the device yet, torch asks the device's own kernels.
_KERNELS = torch.library.Library("aten", "IMPL")
_KERNELS.impl("_copy_from", _copy_from, "Lazy")
for _op in aten.empty.memory_format, aten.empty_strided.default:
    _KERNELS.impl(_op, lambda *arguments, _op=_op, **options: _run(_op, *arguments, **options), "Lazy")
