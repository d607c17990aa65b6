"""A scan's body, shared among blocks.

Every value is a matrix of batch rows by a width. A block owns some rows, and a slice of each width. What a product or
a reduction needs whole, and a state that is read out of place, the owners exchange through memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from dnnc.errors import Error
from dnnc.ir import expr
from dnnc.ir.expr import Size
from dnnc.ir.graph import Dot, Map, Node, Pick, Reduce, Scan, View, dependents, topological
from dnnc.ir.views import is_reshape
from dnnc.lowering.region import Region


def width_of(node: Node) -> Size:
    return expr.product(node.shape[1:])


class Cell:
    def __init__(self, region: Region) -> None:
        assert region.recurrence is not None
        self.scan: Scan = region.recurrence
        scan, returned = self.scan, [output.node for output in self.scan.body.outputs]
        self.sequences = scan.body.inputs[: scan.sequences]
        self.states = scan.body.inputs[scan.sequences : scan.sequences + scan.states]
        self.following = returned[: scan.states]
        picked = {w.node.which: region.buffers[w.node] for w in region.group.writes if isinstance(w.node, Pick)}
        stacked = returned[scan.states :]
        self.outputs = [(node, picked[which]) for which, node in enumerate(stacked) if which in picked]
        self.finals = [picked.get(len(stacked) + at) for at in range(scan.states)]
        roots = [*self.following, *(node for node, _ in self.outputs)]
        self.nodes = topological(roots)
        self.recurrent = dependents(self.nodes, self.states)
        self.products = [node for node in self.nodes if isinstance(node, Dot)]
        if any(isinstance(node, Scan) for node in self.nodes):
            raise Error("a cell may not hold another scan")
        if any(not node.rank or node.shape[0] != roots[0].shape[0] for node in roots):
            raise Error("a cell's states and outputs must all have the batch as their first dim")
        if any(node.rank != 2 or node.operands[1] in self.recurrent for node in self.products):
            raise Error("for now a product in a cell must be of the state, [batch, width], by a matrix that is not")
        self.batch = roots[0].shape[0]

    @cached_property
    def only_multiplied(self) -> set[Node]:
        """The exchanged values that only products need whole. A block that owns all of one need not store it."""
        whole, moved = self._needs
        reduced = {node.operands[0] for node in self.nodes if isinstance(node, Reduce)}
        return whole - moved - reduced

    def siblings(self, node: Dot) -> list[Dot]:
        """The products that a block wants at its own columns, and that share this one's left factor."""
        alike = (x for x in self.products if (x.operands[0], x.shape) == (node.operands[0], node.shape))
        return [x for x in alike if x is node or self.is_computed_in_place(x)]

    def is_computed_in_place(self, node: Node) -> bool:
        whole, moved = self._needs
        return node.shape[:1] == (self.batch,) and (node in whole or node not in moved)

    def rounds(self, is_alone: bool) -> Sequence[Sequence[Node]]:
        """What is exchanged in a step. The values of a round do not depend on each other, so they share a barrier."""
        whole, moved = self._needs
        shared = (whole | moved.intersection(self.states)) - (self.only_multiplied if is_alone else set())
        depth: dict[Node, int] = {}
        for node in self.nodes:
            depth[node] = max((depth[operand] + (operand in shared) for operand in node.operands), default=0)
        ordered: Mapping[Node, int] = {node: depth[node] for node in self.nodes if node in shared}
        return [[node for node in ordered if ordered[node] == level] for level in sorted(set(ordered.values()))]

    @cached_property
    def _needs(self) -> tuple[set[Node], set[Node]]:
        """The values that are needed whole, and those that are read at other places than a block's own."""
        whole: set[Node] = set()
        moved: set[Node] = set()
        for node in reversed(self.nodes):
            is_displaced = node in moved and node not in whole
            for operand in (x for x in node.operands if x in self.recurrent and width_of(x) != 1):
                if isinstance(node, Dot | Reduce):
                    whole.add(operand)
                elif isinstance(node, Map | View) and (is_displaced or not _keeps_places(node, operand)):
                    moved.add(operand)
        return whole, moved


def _keeps_places(node: Node, operand: Node) -> bool:
    return width_of(node) == width_of(operand) and (not isinstance(node, View) or is_reshape(node))
