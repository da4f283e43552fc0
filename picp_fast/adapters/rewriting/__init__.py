"""Rewrites a module's traced graph into one that computes the same on our kernels.

Each pass is an identity of algebra, whatever the values:

1. mutation.py turns changes in place into operations that return new tensors;
2. truncation.py replaces FFTs by truncated transforms, once pieces.py has found which modes count;
3. complex_parts.py computes complex fields as two real ones;
4. fusion.py joins transforms, 1x1 convolutions, sums and activations.

What they put into the graph is in steps.py.
"""

from collections import Counter
from typing import Any

from torch import fx

from picp_fast.adapters.errors import Unsupported
from picp_fast.adapters.rewriting import complex_parts, fusion, mutation, steps, truncation
from picp_fast.adapters.rewriting.nodes import prune

# Why a layer is left although its graph is sound, so that a block may still take it in.
NO_FFT = "runs no FFT"
TOO_MANY_MODES = "keeps too many modes, or picks them by other means than slices"

_TRANSFORMS = steps.analysis, steps.synthesis
_KERNELS = *_TRANSFORMS, steps.mix, steps.spectral, steps.linear, steps.mlp


def rewrite(graph: fx.Graph, spectral: bool) -> str:
    """Rewrites the graph of a `spectral` layer or of a block, and says what then runs on our kernels."""
    output = graph.output_node()
    with graph.inserting_before(output):
        output.args = fx.map_arg(output.args, _laid_out_as_traced)
    for change in (mutation.remove, truncation.truncate, complex_parts.separate, fusion.fuse):
        change(graph)
        prune(graph)

    kernels = [node for node in graph.nodes if node.target in _KERNELS]
    if spectral and not any(node.target in _TRANSFORMS for node in kernels):
        raise Unsupported(TOO_MANY_MODES if any(map(truncation.is_fft, graph.nodes)) else NO_FFT)
    names = [_describe(node) for node in kernels]
    if set(names) <= {"spectral"}:
        raise Unsupported("has nothing to fuse")
    return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in Counter(names).items())


def _laid_out_as_traced(node: fx.Node) -> fx.Node:
    """The caller may take views of a result."""
    return node.graph.call_method("contiguous", (node,)) if node.meta["contiguous"] else node


def _describe(node: Any) -> str:
    options = node.kwargs
    skip = "skip" if node.target is not steps.linear and "weight" in options else None
    residual = "residual" if "residual" in options else None
    return " + ".join(filter(None, [node.target.__name__, skip, residual, options.get("activation")]))
