"""Forms fused multiply-adds.

Triton's own contraction is off. It would skip the rounding that a statement declares, and could give two readers of
one product different values: softmax subtracts from `x * scale` the maximum of those same products.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from dnnc.ir.graph import Const, Graph, Map, Node, Scan


def contract(graph: Graph) -> Graph:
    """Run it before simplification, while each statement's result still has its name."""
    nodes = graph.nodes()
    readers = Counter(operand for node in nodes for operand in node.operands)
    new: dict[Node, Node] = {}

    def is_private_product(node: Node) -> bool:
        is_trivial = any(isinstance(factor, Const) and factor.value == 1 for factor in node.operands)
        return isinstance(node, Map) and node.op == "mul" and not (node.name or is_trivial) and readers[node] == 1

    for node in nodes:
        operands = tuple(new[operand] for operand in node.operands)
        new[node] = replace(node, operands=operands) if operands != node.operands else node
        if isinstance(node, Scan):
            new[node] = replace(node, operands=operands, body=contract(node.body))
        elif isinstance(node, Map) and node.op in ("add", "sub") and node.dtype.is_float:
            left, right = operands
            if is_private_product(node.operands[0]):
                new[node] = replace(node, op="fma", operands=(*left.operands, right if node.op == "add" else -right))
            elif is_private_product(node.operands[1]):
                a, b = right.operands
                new[node] = replace(node, op="fma", operands=(a if node.op == "add" else -a, b, left))
    return graph.rewrite(lambda node: node, new)
