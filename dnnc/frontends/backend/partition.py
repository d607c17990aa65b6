"""Replaces runs of Dynamo's nodes by calls of regions.

A region is recorded node by node, and stays open until a node that PyTorch runs has to come after it.
"""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils import _pytree as pytree

from dnnc.api.capture import stays_with_pytorch
from dnnc.errors import Error
from dnnc.frontends.backend.region import NeedsAnother, Region
from dnnc.frontends.backend.splicing import Splice
from dnnc.frontends.backend.tracing import RegionTracer
from dnnc.frontends.backend.values import Values, memory_of, name_of, run
from dnnc.verbose import log

_SWITCHES = {"_set_grad_enabled", "_enter_autocast", "_exit_autocast", "_enter_inference_mode", "_exit_inference_mode"}
_TRANSFORMS = {"_vmap_increment_nesting", "_grad_increment_nesting", "_jvp_increment_nesting", "_enter_dual_level"}
_NUMBERS = int, float, torch.SymInt, torch.SymFloat, torch.SymBool


def insert_regions(module: fx.GraphModule) -> bool:
    """Changes the module, and tells whether it calls dnnc."""
    values = Values(module.graph)
    if values.fake_mode is None or all(map(stays_with_pytorch, values.tensors)):
        return False
    if transforms := _TRANSFORMS.intersection(map(name_of, module.graph.nodes)):
        log("fallback", f"a whole graph, for its {transforms.pop()}: dnnc takes no part in torch.func")
        return False
    # A size that turns out to be needed as a number changes what was recorded before.
    while (partition := _Partition(module, values)).is_outdated:
        pass
    for line in partition.fallbacks:
        log("fallback", line)
    for splice in partition.splices:
        splice.apply()
    module.recompile()
    return True


class _Partition:
    def __init__(self, module: fx.GraphModule, values: Values) -> None:
        self._module, self._values, self._states = module, values, dict[fx.Node, Any]()
        self._settled = values.settled_sizes()
        self._outer: dict[int, fx.Node] = {}
        self._absorbed = Counter[int]()
        self._open()
        self.splices: list[Splice] = []
        self.fallbacks: list[str] = []
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            for node in module.graph.nodes:
                self._place(node)

    @property
    def is_outdated(self) -> bool:
        return self._values.settled_sizes() != self._settled

    def _open(self) -> None:
        self._region = Region("model", self._outer, self._values)
        self._nodes: dict[fx.Node, bool] = {}
        """Those of the open region, with whether each made its tensors."""

    def _close(self, before: fx.Node) -> None:
        if self._nodes and not self.is_outdated:
            self._absorbed += self._region.changes
            overwritten = {memory for memory, count in self._values.changes.items() if count > self._absorbed[memory]}
            splice = Splice(self._region, self._nodes, before, self._values, dict(self._outer), overwritten)
            self.splices.append(splice)
            for node in splice.kept:
                self._publish(node)
        self._open()

    def _publish(self, node: fx.Node) -> None:
        if isinstance(value := self._values.get(node), torch.Tensor):
            self._outer.setdefault(id(value), node)

    def _place(self, node: fx.Node) -> None:
        if self._is_an_item(node) and node.args[0] in self._nodes:
            self._nodes[node] = self._nodes[node.all_input_nodes[0]]
            return
        if self._is_an_op(node) and not self.is_outdated:
            if (reason := self._refusal(node)) is None:
                return
            if not all(map(stays_with_pytorch, self._values.touched_by(node))):
                self.fallbacks.append(f"{name_of(node)} in PyTorch: {reason.replace('dnnc.jit', 'dnnc')}")
        if self._must_follow(node):
            self._close(node)
        self._publish(node)
        if name_of(node) in _SWITCHES:
            self._states[node] = run(node, *fx.map_arg((node.args, node.kwargs), self._states.get))
            self._open()
        elif node.target is torch.ops.higher_order.tag_activation_checkpoint and not self.is_outdated:
            insert_regions(self._module.get_submodule(node.args[0].target))  # type: ignore[union-attr, arg-type]

    def _is_an_op(self, node: fx.Node) -> bool:
        if node.op not in ("call_function", "call_method") or isinstance(node.target, torch._ops.HigherOrderOperator):
            return False
        is_ours = getattr(node.target, "overloadpacket", node.target) is torch.ops.dnnc.call
        return bool(self._values.touched_by(node)) and not (
            is_ours or self._is_an_item(node) or self._gives_numbers(node)
        )

    def _is_an_item(self, node: fx.Node) -> bool:
        """Of several results."""
        return node.target is operator.getitem and not isinstance(self._values.get(node.args[0]), torch.Tensor)

    def _gives_numbers(self, node: fx.Node) -> bool:
        return all(isinstance(leaf, _NUMBERS) for leaf in pytree.tree_leaves(self._values.get(node)))

    def _must_follow(self, node: fx.Node) -> bool:
        """Else it runs ahead of the open region. One that gives nothing has some other effect."""
        if node.op in ("placeholder", "get_attr"):
            return False
        if not self._nodes.keys().isdisjoint(node.all_input_nodes):
            return True
        touched = set(map(memory_of, filter(Values.is_plain, self._values.touched_by(node))))
        read = (memory_of(tensor) for tensor in self._region.inputs.values())
        may_clash = any(x in touched and (self._values.changes[x] or self._region.changes[x]) for x in read)
        return may_clash or not (self._values.tensors_of(node) or self._gives_numbers(node))

    def _refusal(self, node: fx.Node) -> str | None:
        """Why no region takes the node, or None once the open one has."""
        try:
            with self._region.attempt():
                self._nodes[node] = self._record(node)
        except Exception as error:  # PyTorch has run the node, so whatever stops a rule is no mistake of the user's
            if self._nodes and (isinstance(error, NeedsAnother) or self._must_follow(node)):
                self._close(node)
                return self._refusal(node)
            return error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        return None

    def _record(self, node: fx.Node) -> bool:
        region, values = self._region, self._values
        given, wanted = (
            [x for source in node.all_input_nodes for x in values.tensors_of(source)],
            values.tensors_of(node),
        )
        for tensor in (*given, *wanted):
            region.admit(tensor)
            if memory_of(tensor) in values.resized:
                raise Error("the shape of one of its tensors is changed in place")
        changes = region.changes.total()
        with values.fake_mode, enable_python_dispatcher(), RegionTracer(region):  # type: ignore[union-attr]
            found = run(node, *fx.map_arg((node.args, node.kwargs), values.argument))
        found = [x for x in pytree.tree_leaves(found) if isinstance(x, torch.Tensor)]
        is_in_place = name_of(node).endswith("_") and any(x is y for x in wanted for y in given)
        if region.changes.total() == changes and (is_in_place or not wanted):
            raise Error("it has an effect that only PyTorch can have")
        if [(x.dtype, x.shape) for x in found] != [(x.dtype, x.shape) for x in wanted]:
            raise Error("its result depends on a setting that dnnc does not follow")
        made = set(map(memory_of, wanted)) - set(map(memory_of, given))
        if made and len(made) < len(wanted):
            raise Error("its results share memory")
        for tensor, value in zip(wanted, found, strict=True):
            if not any(tensor is x for x in given):
                region.bind(tensor, value, is_view=not made)
        return bool(made)
