"""Moves the work that depends only on bound inputs out of a graph, so that it is done once."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from dnnc.ir.expr import product, symbols
from dnnc.ir.graph import Custom, Dot, Graph, Input, Iota, Map, Node, Output, Pick, Scan, topological


def hoist(graph: Graph, bound: Set[str]) -> tuple[Graph, Graph]:
    """The setup, which takes the bound inputs; and the rest, which takes the others, those, and the setup's results.

    A value that is larger than what it is made from stays behind: reading it would cost more than making it.
    """
    sources: dict[Node, frozenset[Input]] = {}
    for node in graph.nodes():
        if isinstance(node, Input):
            if node.name in bound:
                sources[node] = frozenset([node])
        elif all(operand in sources for operand in node.operands) and not _is_symbolic(node):
            sources[node] = frozenset().union(*(sources[operand] for operand in node.operands))
    worthwhile = {node for node, inputs in sources.items() if _is_worthwhile(node, inputs)}
    hoisted = [node for node in topological((o.node for o in graph.outputs), worthwhile) if node in worthwhile]
    inputs = {node: Input(node.dtype, node.shape, (), name=node.name or "constant") for node in hoisted}
    setup = Graph(
        f"{graph.name}_setup",
        tuple(x for x in graph.inputs if x.name in bound),
        tuple(Output(x.name, node) for node, x in inputs.items()),
    )
    free = (x for x in graph.inputs if x.name not in bound)
    rest = replace(graph, inputs=(*free, *setup.inputs, *inputs.values()))
    return setup, rest.rewrite(lambda node: node, {**inputs})


def _is_symbolic(node: Node) -> bool:
    return bool(
        symbols(*node.shape, node.value if isinstance(node, Iota) else node.steps if isinstance(node, Scan) else 0)
    )


def _is_worthwhile(node: Node, inputs: Set[Input]) -> bool:
    if not isinstance(node, Map | Pick | Dot | Custom) or not inputs:
        return False
    return _bytes(node) <= sum(map(_bytes, inputs))


def _bytes(node: Node) -> int:
    return int(product(node.shape)) * node.dtype.itemsize
