"""The accelerated model: a view of the original, through which its layers and blocks run on our kernels."""

import copy
from collections.abc import Iterator, MutableMapping
from functools import cache, wraps
from typing import Any, Literal, cast

import torch
from torch import nn
from torch.jit import is_tracing  # type: ignore[attr-defined]

from picp_fast._utils.threads import in_new_thread
from picp_fast.adapters import accelerator, checks, compiling, conventions
from picp_fast.adapters.accelerator import Accelerator
from picp_fast.adapters.calls import Call, buffers_and_generators_restored

# A "parent" only holds layers or blocks. An "unrelated" model has no spectral layer at all.
Role = Literal["layer", "block", "parent", "unrelated"]


class Link(MutableMapping[str, Any]):
    """All that a view has of its own. As a mapping, it is the original's children as the view shows them."""

    def __init__(self, original: nn.Module, role: Role, strict: bool) -> None:
        self.original, self.role, self.strict = original, role, strict
        self.accelerator = Accelerator(role == "layer", strict)
        self._shown: dict[str, tuple[object, object]] = {}

    def __getitem__(self, name: str) -> Any:
        child, known = self.original._modules[name], self._shown.get(name)
        if known is None or known[0] is not child:
            # The compiler could not make a view.
            if child is None or self.role == "unrelated" or torch.compiler.is_dynamo_compiling():
                return child
            role = _role(child)
            known = self._shown[name] = child, view(original_of(child), role, self.strict) if role else child
        return known[1]

    def __setitem__(self, name: str, child: Any) -> None:
        self.original._modules[name] = original_of(child)

    def __delitem__(self, name: str) -> None:
        del self.original._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.original._modules)

    def __len__(self) -> int:
        return len(self.original._modules)


class View(nn.Module):
    """A second module with the very same `__dict__` as its original, so that the two can never differ.

    Each view's class derives from this one and from the original's. It differs in two ways: `forward` goes
    through an `Accelerator`, and children that lead to layers or blocks appear as views too. Other children
    appear as themselves.
    """

    # The link's name is one that no user's class has. `compile()` on a view does not concern the original.
    __slots__ = ("_compiled_call_impl", "_picp_fast_link")
    _picp_fast_link: Link

    def __init_subclass__(cls) -> None:
        """Keeps views out of the registries of subclasses that libraries have."""

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        return cls.__bases__[1](*arguments, **options)  # for `type(self)(...)` and class methods

    def forward(self, *arguments: Any, **options: Any) -> Any:
        link, call = self._picp_fast_link, Call(self, View, arguments, options)
        if accelerator.thread.first_call is None and not checks.thread.is_checking:  # the outermost view
            accelerator.thread.first_call = link.accelerator.meets_new_mode(link.original, call)
            try:
                if is_tracing() and link.role != "unrelated":
                    _fill_caches(self, call)
                return View.forward(self, *arguments, **options)
            finally:
                accelerator.thread.first_call = None
        if type(link.original) is not type(self).__bases__[1]:  # a parametrization or FSDP has changed it
            _set_class(self, _view_class(cast(Any, type(link.original))))
        return link.accelerator.run(link.original, call) if link.role in ("layer", "block") else call.run()

    @property
    def _modules(self) -> Any:  # type: ignore[override]
        # The guards of `torch.compile` read this from `__dict__`, so its tracing must get the same.
        ours = torch.compiler.is_exporting() or checks.thread.is_checking
        if torch.compiler.is_dynamo_compiling() or (torch.compiler.is_compiling() and not ours):
            return self._picp_fast_link.original._modules
        return self._picp_fast_link

    @property  # type: ignore[misc]
    def __class__(self) -> type[nn.Module]:  # type: ignore[override]
        """Parametrizations and FSDP derive a class from this one and assign it to the original."""
        return type(self._picp_fast_link.original)

    def __getattr__(self, name: str) -> Any:
        link = self._picp_fast_link
        return link[name] if name in link.original._modules else getattr(link.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in View.__slots__:
            object.__setattr__(self, name, value)
        elif name == "_modules":
            original_of(self)._modules = {key: original_of(child) for key, child in value.items()}
        else:
            setattr(original_of(self), name, original_of(value))

    def __delattr__(self, name: str) -> None:
        delattr(original_of(self), name)

    def __eq__(self, other: object) -> bool:
        """A hook that keeps a table of modules finds a view there too."""
        return original_of(self) is original_of(other)

    def __hash__(self) -> int:
        return hash(original_of(self))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        link = self._picp_fast_link
        return view, (link.original, link.role, link.strict)

    def __copy__(self) -> nn.Module:
        link = self._picp_fast_link
        return view(copy.copy(link.original), link.role, link.strict)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        link = self._picp_fast_link
        return view(copy.deepcopy(link.original, memo), link.role, link.strict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Completes a pickle that `_blank` began."""
        original, strict = original_of(self), state.pop("_ledger")
        original.__setstate__(state)
        self._picp_fast_link = Link(original, _role(original) or "parent", strict)

    def __prepare_scriptable__(self) -> nn.Module:
        """`torch.jit.script` compiles source code, so it gets the original."""
        return original_of(self)

    def _replicate_for_data_parallel(self) -> nn.Module:
        return original_of(self)._replicate_for_data_parallel()


_set_class = vars(object)["__class__"].__set__


def view_of_model(model: nn.Module, strict: bool) -> nn.Module:
    """The view of a whole model. It makes those of its parts as they are asked for."""
    model = original_of(model)
    related = any(conventions.is_layer(m) or conventions.inverts_fft(m) for m in model.modules())
    role = _role(model) if related else None
    return view(model, role or "unrelated", strict)


def view(original: nn.Module, role: Role, strict: bool) -> nn.Module:
    """A view of one module. Pickles name this function."""
    if any(vars(kind).get("__slots__") for kind in type(original).__mro__):  # they could not be shared
        return original
    result = object.__new__(_view_class(cast(Any, type(original))))
    object.__setattr__(result, "__dict__", vars(original))
    result._picp_fast_link, result._compiled_call_impl = Link(original, role, strict), None
    return result


def original_of(value: Any) -> Any:
    """The module behind a view. Any other value stays as it is."""
    return value._picp_fast_link.original if isinstance(value, View) else value


def accelerator_of(module: nn.Module) -> Accelerator | None:
    """That of a view, or of a `picp_fast.neuraloperator.SpectralConv`."""
    if isinstance(module, View):
        return module._picp_fast_link.accelerator
    return next((value for value in vars(module).values() if isinstance(value, Accelerator)), None)


def _role(module: nn.Module) -> Role | None:
    if conventions.is_layer(module):
        return "layer"
    if conventions.is_block(module):
        return "block"
    return "parent" if any(map(_role, module.children())) else None


@cache
def _view_class(original: Any) -> type[View]:
    @wraps(original.forward)  # exporters read its signature
    def forward(self: View, *arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return View.forward(self, *arguments, **options)
        link = self._picp_fast_link
        if link.role == "unrelated" or type(link.original) is not original:
            return link.original.forward(*arguments, **options)
        # A parent counts as a block here, so that as much of the model as possible joins one graph.
        return compiling.choose(link.accelerator, link.original, Call(self, View, arguments, options))()

    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(original.__name__, (View, original), names | {"forward": forward})


def _fill_caches(model: View, call: Call) -> None:
    """Calls the model once, on a thread that `torch.jit.trace` does not see.

    neuraloperator builds its grid in the first call, and a trace is refused if a second one differs from it.
    """

    def run() -> None:
        with torch.no_grad(), buffers_and_generators_restored(model):
            call.with_tensors(lambda tensor, _: tensor.clone()).run()

    in_new_thread(run)


# Models that version 0.1 pickled name these two.
Ledger = bool


def _blank(original: Any) -> nn.Module:
    return view(object.__new__(original), "parent", False)
