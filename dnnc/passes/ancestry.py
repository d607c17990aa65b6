"""What lies between each node and the inputs. The fuser judges by it what a node costs to compute again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from dnnc.ir.expr import Shape
from dnnc.ir.graph import Blend, Dot, Gather, Map, Node, Reduce, Scan, Scatter, Scores, View, Window
from dnnc.ir.views import own_index

CHEAP_OPS = 32


@dataclass(frozen=True)
class Ancestry:
    ops: int = 0
    inputs: int = 0
    """A bit for each input. A scan counts as one, so that no group keeps several scans' results alive."""
    reductions: frozenset[tuple[Shape, tuple[int, ...]]] = frozenset()
    """The shapes and axes of the nearest reductions."""
    has_window: bool = False
    has_lookup: bool = False
    has_product: bool = False
    follows_product: bool = False
    """Whether it alone reads a product, through maps and views, so that it can be that product's epilogue."""
    blends: frozenset[bool] = frozenset()
    """For each blend that it follows, whether that takes its scores transposed."""
    is_made_of_scores: bool = False
    """By maps and views."""


def trace_ancestry(inputs: Sequence[Node], nodes: Sequence[Node], stored: Container[Node]) -> Mapping[Node, Ancestry]:
    found = {node: Ancestry(inputs=1 << bit) for bit, node in enumerate(inputs)}
    readers = Counter(operand for node in nodes for operand in set(node.operands))
    for node in nodes:
        if isinstance(node, Scan | Scatter):
            found[node] = Ancestry(inputs=1 << len(found))
        elif node not in found:
            private = [found[x] for x in node.operands if readers[x] == 1 and x not in stored]
            parents = [replace(found[x], ops=0) if x in stored else found[x] for x in node.operands]
            found[node] = _of(node, parents, private)
    return found


def _of(node: Node, parents: Sequence[Ancestry], private: Sequence[Ancestry]) -> Ancestry:
    inputs = 0
    for parent in parents:
        inputs |= parent.inputs
    if isinstance(node, Dot):
        return Ancestry(
            inputs=inputs,
            has_product=True,
            follows_product=True,
            blends=frozenset([_is_transposed(node.operands[0])] * isinstance(node, Blend)),
            is_made_of_scores=isinstance(node, Scores),
        )
    if isinstance(node, Reduce) and not isinstance(node, Window):
        return Ancestry(0, inputs, frozenset([(node.operands[0].shape, node.axes)]))
    return Ancestry(
        min(sum(parent.ops for parent in parents) + isinstance(node, Map), CHEAP_OPS + 1),
        inputs,
        frozenset().union(*(parent.reductions for parent in parents)),
        isinstance(node, Window) or any(parent.has_window for parent in parents),
        isinstance(node, Gather) or any(parent.has_lookup for parent in parents),
        any(parent.has_product for parent in parents),
        any(parent.follows_product for parent in private),
        frozenset().union(*(parent.blends for parent in private)),
        isinstance(node, Map | View) and any(parent.is_made_of_scores for parent in parents),
    )


def _is_transposed(node: Node) -> bool:
    return isinstance(node, View) and node.index[-1:] != own_index(node.shape)[-1:]
