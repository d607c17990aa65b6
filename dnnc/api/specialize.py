"""Decides which named dims are constants of the kernels, and which stay their arguments."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from dnnc.ir import expr
from dnnc.ir.expr import Shape, Symbol
from dnnc.ir.graph import Dot, Graph, Reduce, Scan
from dnnc.lowering.target import VECTOR_BYTES
from dnnc.runtime.buffers import dim_order

_LARGE = 1 << 20
_SHORT = 32


def tile_shaping_dims(graph: Graph, tensors: Sequence[torch.Tensor], sizes: Mapping[Symbol, int]) -> set[str]:
    """The dims that are worth a kernel of their own.

    A small call costs its launch, so one general kernel serves all sizes. In a large one, the innermost dims decide
    whether accesses are whole vectors, and a short reduced dim is unrolled. The outermost dim, a batch, never counts.
    With products or a recurrence, each tensor's innermost dim is a width that shapes tiles at any size.
    """
    inputs = [(x.shape, dim_order(tensor)) for x, tensor in zip(graph.inputs, tensors, strict=False)]
    layouts = inputs + [(output.node.shape, output.order) for output in graph.outputs if output.order]

    def count(shape: Shape) -> int:
        return expr.evaluate(expr.product(shape), sizes)

    largest = max((count(shape) for shape, _ in layouts), default=0)
    multiplies = any(isinstance(node, Dot | Scan) for node in graph.nodes())
    if largest < _LARGE and not multiplies:
        return set()
    chosen: set[Symbol] = set()
    outermost: set[Symbol] = set()
    for shape, order in layouts:
        extents = [shape[dim] for dim in order if count((shape[dim],)) > 1]
        if extents and (multiplies or count(shape) * 4 > largest):
            outermost |= expr.symbols(extents[0])
            inner = 1
            while len(extents) > 1 and math.gcd(inner, VECTOR_BYTES) < VECTOR_BYTES and not (multiplies and inner > 1):
                inner *= count((extents[-1],))
                chosen |= expr.symbols(extents.pop())
    for node in graph.nodes():
        if isinstance(node, Reduce) and count(node.extents) <= _SHORT:
            chosen |= expr.symbols(*node.extents) - outermost
    return {symbol.name for symbol in chosen}
