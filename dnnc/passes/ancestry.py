"""What lies between each node and the inputs. The fuser judges by it what a node costs to compute again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from dnnc.ir.expr import Shape
from dnnc.ir.graph import Blend, Dot, Gather, Map, Node, Reduce, Scan, Scatter, Scores, View, Window
from dnnc.ir.maps import is_draw
from dnnc.ir.views import own_index

CHEAP_OPS = 32


@dataclass(frozen=True)
class Ancestry:
    ops: int = 0
    inputs: int = 0
    """A bit for each input. So that no group keeps much alive, a scan counts as one, like all that starts afresh."""
    reductions: frozenset[tuple[Shape, tuple[int, ...]]] = frozenset()
    """The shapes and axes of the nearest reductions."""
    has_window: bool = False
    has_lookup: bool = False
    has_product: bool = False
    follows_product: bool = False
    """Whether it alone reads a product, through maps and views, so that it can be that product's epilogue."""
    is_laborious: bool = False
    """Whether it alone reads a draw or a scatter's sums, whose arithmetic would hold up the tensor cores."""
    blends: frozenset[tuple[Node, bool]] = frozenset()
    """The scores of the blends that it follows, and whether they take them transposed."""
    scores: frozenset[Node] = frozenset()
    """Those that it is made of, by maps and views."""


def trace_ancestry(inputs: Sequence[Node], nodes: Sequence[Node], stored: Container[Node]) -> Mapping[Node, Ancestry]:
    found = {node: Ancestry(inputs=1 << bit) for bit, node in enumerate(inputs)}
    readers = Counter(operand for node in nodes for operand in set(node.operands))
    for node in nodes:
        if isinstance(node, Scan | Scatter) or is_draw(node):
            found[node] = Ancestry(inputs=1 << len(found), is_laborious=is_draw(node))
        elif node not in found:
            private = [found[x] for x in node.operands if readers[x] == 1 and x not in stored]
            parents = [replace(found[x], ops=0) if x in stored else found[x] for x in node.operands]
            own = _of(node, parents, private)
            ends_an_epilogue = own.follows_product and readers[node] > 1
            found[node] = replace(own, inputs=1 << len(found)) if ends_an_epilogue else own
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
            blends=frozenset(
                (x, _is_transposed(node.operands[0])) for x in parents[0].scores if isinstance(node, Blend)
            ),
            scores=frozenset([node] * isinstance(node, Scores)),
        )
    if isinstance(node, Reduce) and not isinstance(node, Window):
        return Ancestry(0, inputs, frozenset([(node.operands[0].shape, node.axes)]))
    is_laborious = any(x.is_laborious for x in private) or any(isinstance(x, Scatter) for x in node.operands)
    return Ancestry(
        min(sum(parent.ops for parent in parents) + isinstance(node, Map), CHEAP_OPS + 1),
        inputs,
        frozenset().union(*(parent.reductions for parent in parents)),
        isinstance(node, Window) or any(parent.has_window for parent in parents),
        isinstance(node, Gather) or any(parent.has_lookup for parent in parents),
        any(parent.has_product for parent in parents),
        any(parent.follows_product for parent in private) and not is_laborious,
        is_laborious,
        frozenset().union(*(parent.blends for parent in private)),
        frozenset().union(*(parent.scores for parent in parents if isinstance(node, Map | View))),
    )


def _is_transposed(node: Node) -> bool:
    return isinstance(node, View) and node.index[-1:] != own_index(node.shape)[-1:]
