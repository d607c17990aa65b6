"""Reverse-mode differentiation of a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dnnc.ir.graph import (
    Const,
    Custom,
    Dot,
    Graph,
    Input,
    Map,
    Node,
    Output,
    Pick,
    Saved,
    Scan,
    Scores,
    View,
    Window,
    dependents,
    topological,
    without_views,
)
from dnnc.ir.maps import cast, is_widening
from dnnc.ir.views import is_reshape, reshape
from dnnc.passes.backpropagate import active_nodes, backpropagate, scan_results
from dnnc.passes.garbage import collecting_later
from dnnc.passes.gradients import is_rectifier


class Derivative:
    """A graph's forward and backward passes, for the inputs at the `wanted` positions.

    The backward pass recomputes elementwise values. It is handed the inputs, the results that a stated gradient
    reads, and the results of reductions, products and scans, which are costly to find again.
    """

    @collecting_later()
    def __init__(self, graph: Graph, wanted: Sequence[int]) -> None:
        self._graph, self._wanted = graph, [graph.inputs[position] for position in wanted]
        self._nodes = graph.nodes()
        self._active, self._results = active_nodes(self._nodes, self._wanted), scan_results(self._nodes)
        self.differentiable = [at for at, output in enumerate(graph.outputs) if output.node in self._active]
        """The positions of the results that a gradient flows through."""

        sources: dict[Node, int] = {node: position for position, node in enumerate(graph.inputs)}
        products = _results_of_products(self._nodes)
        holders = {x: x for x in products} | {x: y for y in products if (x := _stated_result(y)) is not None}
        holders |= {x: y for y in self._nodes if (x := _rectifier_between_saves(y)) is not None}
        for position, output in enumerate(graph.outputs, len(graph.inputs)):
            if (stated := _stated_result(output.node)) is not None:
                sources[stated] = position
            if output.node in holders:
                sources[output.node] = position
        statistics = {node for node in self._nodes if _is_statistic(node)}.union(*self._results.values())
        # A scan reads its hoisted products from memory, so they are there to be saved, with their epilogues.
        hoisted = {x for scan in self._results for x in map(without_views, scan.operands) if isinstance(x, Map)}
        statistics |= hoisted & dependents(self._nodes, (node for node in self._nodes if isinstance(node, Dot)))
        _, gradients = self._pull_back(self.differentiable)
        holders = {node: node for node in statistics} | holders
        holders |= {x: holders[x.operands[0]] for x in statistics if isinstance(x, Saved) and x.operands[0] in holders}
        needed = topological(gradients, holders.keys() | sources.keys())
        held = {node: holders[node] for node in needed if node in holders and node not in sources}
        extra = {
            node: at for at, node in enumerate(dict.fromkeys(held.values()), len(graph.inputs) + len(graph.outputs))
        }
        sources |= {node: extra[holder] for node, holder in held.items()}

        self.forward = replace(graph, outputs=graph.outputs + tuple(Output("statistic", node) for node in extra))
        """The graph, with the saved values as further results."""
        self._sources = {node: sources[node] for node in needed if node in sources}
        self.saved = list(self._sources.values())
        """What the backward pass takes before the cotangents, as positions in the forward inputs and results."""

    @collecting_later()
    def backward(self, seeded: Sequence[int], orders: Sequence[tuple[int, ...] | None]) -> Graph:
        """The gradients, in these memory orders, from the cotangents of the results at the `seeded` positions."""
        cotangents, gradients = self._pull_back(seeded)
        forward = [Output(x.name, x, x.order, x.engine) for x in self._graph.inputs] + list(self.forward.outputs)
        saved = [_input_like(forward[position], forward[position].name) for position in self.saved]
        given: Mapping[Node, Node] = {
            node: reshape(cast(x, node.dtype), node.shape) for node, x in zip(self._sources, saved, strict=True)
        }
        outputs = (
            Output(f"d_{x.name}", gradient, order, x.engine)
            for x, gradient, order in zip(self._wanted, gradients, orders, strict=True)
        )
        graph = Graph(f"{self._graph.name}_backward", (*saved, *cotangents), tuple(outputs))
        return graph.rewrite(lambda node: node, given)

    def _pull_back(self, seeded: Sequence[int]) -> tuple[list[Input], list[Node]]:
        outputs = [self._graph.outputs[position] for position in seeded]
        seeds = [_input_like(output, f"d_{output.name}") for output in outputs]
        pairs = zip((output.node for output in outputs), seeds, strict=True)
        cotangents = backpropagate(self._nodes, self._active, pairs, self._results)
        return seeds, [cast(cotangents.get(x, Const(x.dtype, x.shape, (), 0)), x.dtype) for x in self._wanted]


def _input_like(output: Output, name: str) -> Input:
    return Input(output.node.dtype, output.node.shape, (), output.engine, name=name)


def _is_statistic(node: Node) -> bool:
    """A window is computed again."""
    if isinstance(node, Pick):
        return not isinstance(node.operands[0], Window)
    return isinstance(node, Dot | Saved) and not isinstance(node, Scores)


def _results_of_products(nodes: Sequence[Node]) -> list[Node]:
    """Those of the statements that have a product. They are smaller than the product, or are stored anyway."""
    unnamed: set[Node] = set()
    results = []
    for node in nodes:
        if (isinstance(node, Dot) and not isinstance(node, Scores)) or not unnamed.isdisjoint(node.operands):
            if node.name:
                results.append(node)
            elif not isinstance(node, Scan):
                unnamed.add(node)
    return [node for node in results if node.dtype.is_float and node.dtype.bits >= 16]


def _rectifier_between_saves(node: Node) -> Node | None:
    """The one that this node saves, if its operand is saved too. Its gradient then spares the operand."""
    found = _stated_result(node.operands[0]) if isinstance(node, Saved) else None
    if found is None or not is_rectifier(found):
        return None
    x = found.operands[2]
    return found if isinstance(x.operands[0] if is_widening(x) else x, Saved) else None


def _stated_result(output: Node) -> Node | None:
    """The node whose gradient reads its result, if this output holds one to 16 bits at least."""
    if isinstance(output, Map) and output.op == "cast" and output.dtype.is_float and output.dtype.bits == 16:
        output = output.operands[0]
    while isinstance(output, View) and is_reshape(output):
        output = output.operands[0]
    return output if (isinstance(output, Custom) and output.rule) or is_rectifier(output) else None
