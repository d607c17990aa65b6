"""Runs AOTAutograd's graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.utils import make_boxed_func

from dnnc.api.custom_op import past_the_dispatcher

aten = torch.ops.aten
_PASSES = torch.ops.dnnc.forward.default, torch.ops.dnnc.backward.default


def runnable(module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    graph = module.graph
    _drop_needless_copies(graph)
    _batch_updates(graph)
    for node in graph.nodes:
        if node.target in _PASSES:
            text, constants, wanted, sizes, device, tensors, *seeded = node.args
            node.target, node.args = past_the_dispatcher(text, constants, wanted, *seeded), (tensors, sizes, device)
    module.recompile()
    return make_boxed_func(module.forward)


def _drop_needless_copies(graph: fx.Graph) -> None:
    """A region gets a copy of what is changed later, in case it saves it for the backward pass. It seldom does."""
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        if not node.kwargs and all(user.target in _PASSES for user in node.users):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _batch_updates(graph: fx.Graph) -> None:
    """A graph ends by copying into the inputs that it changes, such as each norm's running statistics."""
    updates: dict[Any, list[fx.Node]] = {}
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, source = node.args
        if source.target is aten.copy.default and _is_an_update(source, target):
            node.args = target, source.args[1]  # functionalization had put a copy between
            graph.erase_node(source)
        if not node.users and _comes_from_a_region(node.args[1]):
            updates.setdefault((target.meta["val"].dtype, target.meta["val"].device), []).append(node)
    for nodes in updates.values():
        with graph.inserting_after(nodes[-1]):
            graph.call_function(torch._foreach_copy_, tuple(map(list, zip(*(x.args for x in nodes), strict=True))))
        for node in nodes:
            graph.erase_node(node)


def _is_an_update(copy: fx.Node, target: fx.Node) -> bool:
    return len(copy.users) == 1 and copy.args[0] is target and _comes_from_a_region(copy.args[1])


def _comes_from_a_region(value: object) -> bool:
    return isinstance(value, fx.Node) and any(source.target in _PASSES for source in value.all_input_nodes)
