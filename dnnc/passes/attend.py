"""Finds attention: a product of a softmax of products. It becomes a `Blend`, which stores no scores in either pass."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from dnnc.ir.dtypes import F16, DType
from dnnc.ir.expr import Shape, Size, indices, product
from dnnc.ir.graph import (
    Blend,
    Const,
    Custom,
    Dot,
    Graph,
    Iota,
    Map,
    Node,
    Pick,
    Reduce,
    Scores,
    View,
    at,
    operand_index,
    rewrite,
    topological,
)
from dnnc.ir.maps import apply, as_node, cast, to_float, where
from dnnc.ir.products import dot, transposed
from dnnc.ir.reductions import reduce, reduce_state, sum_to
from dnnc.ir.views import expand, own_index, view
from dnnc.primitives.softmax import normalizer

_MOST_DEPTH_BYTES = 2048
"""Of the scores. A block holds so much of each of its rows."""


def find_attention(graph: Graph) -> Graph:
    nodes, new = graph.nodes(), dict[Node, Node]()
    readers = Counter([*(x for node in nodes for x in node.operands), *(y.node for y in graph.outputs)])
    for node in nodes:
        operands = tuple(new[operand] for operand in node.operands)
        new[node] = node if operands == node.operands else replace(node, operands=operands)
        if type(node) is Dot and not node.is_empty and (path := _path_to_softmax(node.operands[0], readers)):
            new[node] = _blended(node, [new[step] for step in path], operands[1]) or new[node]
    return graph.rewrite(lambda node: node, new)


def _path_to_softmax(node: Node, readers: Mapping[Node, int]) -> list[Node]:
    """Through roundings, views of whole rows, and factors such as dropout's. Nothing else may read any of them."""
    path = []
    while readers[node] == 1 and node.dtype.is_float and node.dtype.bits >= 16:
        path.append(node)
        match node:
            case Custom(operands=(Map(op="mul", operands=(Map(op="fast_exp", operands=(shifted,)), _)), _)):
                return path if _is_less_its_maximum(shifted) else []
            case View(guards=(), operands=(source,)) if _keeps_rows(node):
                node = source
            case Map(op="cast" | "mul" | "div", operands=(source, *_)) if source.shape == node.shape:
                node = source
            case Map(op="select", operands=(_, Const(value=0), source) | (_, source, Const(value=0))):
                node = source
            case _:
                break
    return []


def _is_less_its_maximum(node: Node) -> bool:
    match node:
        case Map(op="sub", operands=(x, Pick(operands=(Reduce(monoid="softmax") as found,)))):
            return found.axes == (x.rank - 1,) and x.shape[-1] not in (0, 1)
    return False


def _keeps_rows(node: View) -> bool:
    if not node.index or not node.shape or node.shape[-1] != node.operands[0].shape[-1]:
        return False
    last = own_index(node.shape)[-1]
    return node.index[-1] == last and indices(last).isdisjoint(indices(*node.index[:-1]))


def _blended(node: Dot, path: Sequence[Node], values: Node) -> Node | None:
    *steps, softmax = path
    scores, kept, dtypes = _of_transient_products(softmax.operands[1]), as_node(1.0), [values.dtype]
    if (
        scores is None
        or not _is_shallow(values)
        or any(
            step.shape != source.shape for step, source in zip(steps, path[1:], strict=True) if isinstance(step, Map)
        )
    ):
        return None
    for step, source in zip(steps[::-1], path[::-1], strict=False):
        if isinstance(step, View):
            kept = (
                replace(step, dtype=kept.dtype, operands=(expand(kept, source.shape),), name="") if kept.rank else kept
            )
            scores = replace(step, dtype=scores.dtype, operands=(scores,), name="")
        elif isinstance(step, Map) and step.op == "cast":
            dtypes.append(step.dtype)
        elif isinstance(step, Map):
            operands = (kept if x is source else x for x in step.operands)
            kept = where(*operands) if step.op == "select" else apply(step.op, *operands)
            dtypes = [values.dtype]  # an earlier rounding does not limit this factor's range
    # The weights are rounded before they are normalised, when the greatest of a row is its whole factor.
    rounded = min(dtypes, key=lambda dtype: dtype.bits)
    if rounded is F16 and _largest(kept) > _largest_of(F16):
        return None
    top, total = reduce_state("softmax", scores, [scores.rank - 1])
    inf_as_zero = getattr(softmax.operands[0].operands[1], "op", "") == "select"
    weights = cast(apply("fast_exp", scores - top) * kept, rounded)
    scale = normalizer(total, inf_as_zero)
    y = cast(dot(cast(weights, values.dtype), values, node.precision, kind=Blend) * scale, node.dtype)

    def gradients(
        dy: Node, y: Node, scores: Node, values: Node, kept: Node, top: Node, scale: Node
    ) -> tuple[Node, ...]:
        dy, weights = cast(dy, values.dtype), apply("fast_exp", scores - top) * scale
        d_weights = dot(dy, transposed(values), node.precision, is_gradient=True, kind=Scores)
        d_scores = weights * (d_weights * kept - reduce("add", to_float(dy) * y, [y.rank - 1]))
        d_values = dot(transposed(cast(weights * kept, dy.dtype)), dy, node.precision, is_gradient=True, kind=Blend)
        return sum_to(d_scores, scores.shape), sum_to(d_values, values.shape), sum_to(weights * d_weights, kept.shape)

    return Custom(y.dtype, y.shape, (y, scores, values, kept, top, scale), gradients, name=node.name)


def _largest(factor: Node) -> float:
    """A bound on its magnitude, wherever it is finite."""
    bounds: dict[Node, float] = {}
    for node in topological([factor]):
        match node:
            case Const(value=value):
                bound = abs(value)
            case Map(op="mul", operands=(a, b)):
                bound = bounds[a] * bounds[b]
            case Map(op="div", operands=(a, Const(value=divisor))) if divisor:
                bound = bounds[a] / abs(divisor)
            case Map(op="select", operands=(_, a, b)):
                bound = max(bounds[a], bounds[b])
            case Map(op="cast") | View(fill=0) | Custom():
                bound = bounds[node.operands[0]]
            case _:
                bound = math.inf
        bounds[node] = min(_largest_of(node.dtype), bound)
    return bounds[factor]


def _largest_of(dtype: DType) -> float:
    return max(map(abs, dtype.limits)) if dtype.limits else torch.finfo(dtype.storage).max


def _of_transient_products(scores: Node) -> Node | None:
    """The same values, with the products that they come of as `Scores`; None if there are none."""
    size, pending, given = product(scores.shape), [scores], dict[Node, Node]()
    for node in pending:
        if isinstance(node, Map | View | Custom) and product(node.shape) == size:
            pending += (x for x in node.operands if x not in pending)
        elif type(node) is Dot and product(node.shape) == size and _is_shallow(node.operands[0]):
            given[node] = Scores(**vars(node))
        else:
            given[node] = node
    return rewrite([scores], _as_guards, given)[0] if any(x is not y for x, y in given.items()) else None


def _is_shallow(rows: Node) -> bool:
    """Whether they may be a factor of scores. The values are one in the backward pass."""
    return 0 < int(rows.shape[-1]) * rows.dtype.itemsize <= _MOST_DEPTH_BYTES


def _as_guards(node: Node) -> Node:
    """A mask that compares positions, as a view. Its guards tell which tiles are masked whole, and which not at all."""
    match node:
        case Map(op="select", operands=(condition, chosen, otherwise)):
            is_kept = _is_minus_infinity(otherwise)
            kept, other = (chosen, otherwise) if is_kept else (otherwise, chosen)
            guards = _guards(condition, operand_index(node, condition, own_index(node.shape)))
            if _is_minus_infinity(other) and kept.shape == node.shape and (guards if is_kept else len(guards) == 1):
                guards = guards if is_kept else [-1 - guards[0]]
                return view(kept, node.shape, lambda index: index, -math.inf, guards)
    return node


def _is_minus_infinity(node: Node) -> bool:
    while isinstance(node, Map) and node.op == "cast" and node.dtype.is_float and node.dtype.bits >= 16:
        (node,) = node.operands
    return isinstance(node, Const) and node.value == -math.inf


def _guards(node: Node, index: Shape) -> list[Size]:
    """What is not negative just where the node is not 0, if it is a conjunction of comparisons of positions."""
    operands = [(x, operand_index(node, x, index)) for x in node.operands] if isinstance(node, Map | View) else []
    match node:
        case Map(op="cast") | View(guards=()):
            return _guards(*operands[0])
        case Map(op="and" | "mul" | "min"):
            first, second = (_guards(*operand) for operand in operands)
            return first + second if first and second else []
        case Map(op="le" | "lt" | "ge" | "gt"):
            low, high = (_position(*operand) for operand in operands[:: 1 if node.op[0] == "l" else -1])
            return [] if low is None or high is None else [high - low - (node.op[1] == "t")]
    return []


def _position(node: Node, index: Shape) -> Size | None:
    """Lengths are far below 2^31, so a sum of a few positions loses nothing to s32."""
    if node.dtype.is_float or node.dtype.bits < 32:
        return None
    parts = [_position(x, operand_index(node, x, index)) for x in node.operands if isinstance(node, Map | View)]
    match node, parts:
        case Iota(), _:
            return at([node.value], node, index)[0]
        case Const(), _:
            return int(node.value) if abs(node.value) < 2**30 else None
        case (Map(op="cast") | View(guards=()), [same]):
            return same
        case Map(op="add" | "sub"), [a, b] if a is not None and b is not None:
            return a + b if getattr(node, "op", "") == "add" else a - b
        case Map(op="mul"), [a, int(step)] if a is not None and abs(step) == 1:
            return a * step
    return None
