"""Puts a region's call in the place of its nodes."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from dnnc.api.recording import draw_seed
from dnnc.frontends.backend.program import PLACE, differentiable_inputs
from dnnc.frontends.backend.region import Region, layout_of
from dnnc.frontends.backend.values import Values, memory_of
from dnnc.ir.program import Parameter

Tensor = torch.Tensor


class Splice:
    """A region's results own their memory. The views of them that later nodes need stay in the graph."""

    def __init__(
        self,
        region: Region,
        nodes: Mapping[fx.Node, bool],
        before: fx.Node,
        values: Values,
        outer: Mapping[int, fx.Node],
        overwritten: Set[int],
    ) -> None:
        """`nodes` tells whether each made its tensors. `overwritten` has the memories that later nodes may change."""
        self._region, self._nodes, self._before, self._values, self._outer = region, nodes, before, values, outer
        self._overwritten = overwritten if region.takes_gradients else set()
        self._firsts = {id(values.get(node)): node for node in reversed(list(nodes))}
        needed = {node for node in nodes if any(user not in nodes for user in node.users)}
        for node in reversed(list(nodes)):
            if node in needed and not nodes[node]:
                needed.update([self._first(node)] if self._first(node) is not node else node.all_input_nodes)
        self.kept = [node for node in nodes if node in needed]
        self._made = list({id(x): x for node in self.kept if nodes[node] for x in values.tensors_of(node)}.values())
        self._changed = region.changed_inputs()
        results = self._made + self._changed
        self._function = region.program(results) if results else None

    def _first(self, node: fx.Node) -> fx.Node:
        """An op in place, like one that has nothing to do, gives a tensor that another node gave before."""
        key = id(self._values.get(node))
        return self._outer.get(key) or self._firsts[key]

    def apply(self) -> None:
        """Kept nodes stay the same objects, since later regions know their inputs by them."""
        graph = self._before.graph
        with graph.inserting_before(self._before):
            results = self._call(graph)
            for tensor in self._changed:
                graph.call_method("copy_", (self._outer[id(tensor)], results[id(tensor)]))
        for node in self.kept:
            self._before.prepend(node)
            if self._nodes[node]:
                _become(node, pytree.tree_map_only(Tensor, lambda x: results[id(x)], self._values.get(node)))
            elif self._first(node) is not node:
                _become(node, self._first(node))
        for node in reversed([node for node in self._nodes if node not in self.kept]):
            graph.erase_node(node)

    def _call(self, graph: fx.Graph) -> dict[int, fx.Node]:
        if self._function is None:
            return {}
        region, differentiable = self._region, differentiable_inputs(self._function)

        def argument(parameter: Parameter) -> fx.Node:
            if parameter is PLACE:
                return graph.call_function(torch.empty, (0,), {"dtype": torch.bool, "device": region.device})
            if (tensor := region.inputs.get(parameter.name.text)) is None:
                return graph.call_function(draw_seed, (region.device,))
            node, memory = self._outer[id(tensor)], memory_of(tensor)
            if parameter.name not in differentiable and tensor.is_floating_point():
                node = graph.call_method("detach", (node,))  # its gradient is None, and not zeros
            if (layout := parameter.type.layout) and layout != layout_of(tensor):
                node = graph.call_function(_in_order, (node, layout.order))
            is_changed = memory in self._overwritten or (region.takes_gradients and region.changes[memory])
            return graph.call_method("clone", (node,)) if is_changed else node

        def result(position: int, tensor: Tensor) -> fx.Node:
            node = graph.call_function(operator.getitem, (call, position))
            return graph.call_method("clone", (node,)) if memory_of(tensor) in self._overwritten else node

        arguments = list(map(argument, self._function.parameters))
        call = graph.call_function(torch.ops.dnnc.call.default, (str(self._function), arguments))
        return {id(x): result(at, x) for at, x in enumerate(self._made + self._changed)}


def _become(node: fx.Node, value: Any) -> None:
    """A node's arguments cannot hold one of PyTorch's named tuples."""
    is_tuple = isinstance(value, tuple)
    node.op, node.target, node.args, node.kwargs = "call_function", _same, (tuple(value) if is_tuple else value,), {}


def _in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permute(*order).contiguous().movedim(tuple(range(x.dim())), tuple(order))


def _same(value: Any) -> Any:
    return value
