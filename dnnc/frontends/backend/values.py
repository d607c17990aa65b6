"""What Dynamo found each of its nodes to give."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

Tensor = torch.Tensor


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def run(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


class Values:
    """Its fake tensors share their memory, and are the same objects, just where the real ones will."""

    def __init__(self, graph: fx.Graph) -> None:
        twins: dict[int, Tensor] = {}
        self.changes = Counter[int]()
        """For each memory, how often the graph changes it."""

        def twin(tensor: Tensor) -> Tensor:
            """Running a node again must leave no trace in Dynamo's own."""
            if id(tensor) not in twins and self.is_plain(tensor):
                self.changes[memory_of(tensor)] = 0 if tensor.is_inference() else tensor._version
                twins[id(tensor)] = tensor.data
            return twins.setdefault(id(tensor), tensor)

        self._values = {
            node: pytree.tree_map_only(Tensor, twin, node.meta.get("example_value")) for node in graph.nodes
        }
        self.tensors = list(twins.values())
        self.fake_mode = next((x.fake_mode for x in self.tensors if isinstance(x, FakeTensor)), None)
        resizing = (x for node in graph.nodes if _resizes_in_place(node) for x in self.tensors_of(node))
        self.resized = set(map(memory_of, filter(self.is_plain, resizing)))
        """The memories of tensors that have only their last shape here."""

    @staticmethod
    def is_plain(tensor: Tensor) -> bool:
        is_dense = type(tensor) is FakeTensor and tensor.layout == torch.strided
        return is_dense and not (tensor.is_neg() or tensor.is_quantized or tensor.is_nested)

    def get(self, node: Any) -> Any:
        return self._values.get(node) if isinstance(node, fx.Node) else node

    def argument(self, node: fx.Node) -> Any:
        """`dynamic=True` makes every float a symbol, and dnnc takes those as constants. Else one is known to change."""

        def plain(number: Any) -> Any:
            if isinstance(number, torch.SymInt):
                return int(number) if number.node.expr.is_number else number
            is_fixed = number.node.expr.is_number or not (
                torch._dynamo.config.assume_static_by_default
                or any(x.is_integer for x in number.node.expr.free_symbols)
            )
            return float(number) if is_fixed else number

        return pytree.tree_map_only((torch.SymInt, torch.SymFloat), plain, self._values[node])

    def tensors_of(self, node: fx.Node) -> list[Tensor]:
        return [leaf for leaf in pytree.tree_leaves(self._values.get(node)) if isinstance(leaf, Tensor)]

    def touched_by(self, node: fx.Node) -> list[Tensor]:
        return [tensor for source in (*node.all_input_nodes, node) for tensor in self.tensors_of(source)]

    def settled_sizes(self) -> int:
        """How many dynamic sizes have been found to be constants, or to equal others."""
        assert self.fake_mode is not None
        return sum(bool(x.is_integer) for x in getattr(self.fake_mode.shape_env, "replacements", ()))


def _resizes_in_place(node: fx.Node) -> bool:
    name = name_of(node).partition(".")[0]
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.startswith("__") else None
    return packet is not None and any(torch.Tag.inplace_view in getattr(packet, x).tags for x in packet.overloads())
