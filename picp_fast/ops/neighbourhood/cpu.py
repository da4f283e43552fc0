"""The weighted sum as programs of the formula interpreter."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from picp_fast.ops import memory
from picp_fast.ops.formula import Builder, Formula, cpu
from picp_fast.ops.neighbourhood.reference import Weights

_MOST_INPUTS = 48  # of one program, whose tiles must all fit the cache

_programs: WeakKeyDictionary[Weights, dict[Sequence[int], list[tuple[Formula, list[int]]]]] = (
    WeakKeyDictionary()
)


def weighted_sum(table: Weights, inputs: Sequence[Tensor], grid: Sequence[int]) -> Tensor:
    if grid not in (programs := _programs.setdefault(table, {})):
        programs[grid] = [_program(table, outputs, grid) for outputs in _groups(table)]
    parts = [
        cpu.evaluate(formula, inputs[reads[0]], [inputs[index] for index in reads[1:]], None, 0.0)
        for formula, reads in programs[grid]
    ]
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts, 1, out=memory.empty([len(parts[0]), len(table.reads), *grid], parts[0]))


def _groups(table: Weights) -> list[list[int]]:
    """Runs of outputs that together read few enough inputs."""
    groups, read = [list[int]()], set[int]()
    for output, reads in enumerate(table.reads):
        if len(read := read.union(reads)) > _MOST_INPUTS and groups[-1]:
            groups.append([])
            read = set(reads)
        groups[-1].append(output)
    return groups


def _program(table: Weights, outputs: list[int], grid: Sequence[int]) -> tuple[Formula, list[int]]:
    builder, reads = (
        Builder(len(grid)),
        sorted({index for output in outputs for index in table.reads[output]}),
    )
    values, results = {index: builder.input() for index in reads}, []
    for output in outputs:
        total = builder.value(float(table.bias[output]))
        for index, weights in zip(table.reads[output], table.weights[output].tolist(), strict=True):
            total += builder.stencil(
                values[index], dict(zip(map(tuple, table.shifts), weights, strict=True)), 1.0
            )
        results.append(total)
    return Formula(builder.finish(results), [table.ends(grid)] * len(reads), 1), reads
