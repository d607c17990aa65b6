"""The choice not to fuse: a region as several, with values going through memory between them.

The fuser decides by rules of thumb. A cut lets the tuner overrule it, and it separates two scans that are slower side
by side than one after the other, or two siblings that were joined.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dnnc.ir.graph import Dot, Graph, Input, Map, Node, Output, Pick, Window, rewrite, topological, without_views
from dnnc.lowering.region import Region, allocate
from dnnc.lowering.schedules.config import Config
from dnnc.lowering.target import Buffer
from dnnc.passes.fuse import fuse
from dnnc.verbose import silenced

_MOST_CUTS = 4


@dataclass(frozen=True)
class Cut(Config):
    at: int = 0
    """The value to store, by its place among the group's nodes. Two scans or two siblings need none."""

    def __str__(self) -> str:
        return f"cut at={self.at}"


APART = Cut("cut", 0, ())


def configs(region: Region) -> list[Cut]:
    """Before a product or a window, which computes its operand many times over; and after one, before its post-ops."""
    group = region.group
    if group.sweep or group.scatters:
        return []
    if region.recurrence:
        return [APART] * (len(group.scans) > 1)
    nodes, read = group.nodes(), {element.node for element in group.reads}
    inner = {node: at for at, node in enumerate(nodes) if node not in region.buffers and node.shape}
    heavy = [node for node in nodes if node not in read and isinstance(node, Dot | Window)]
    before = (x for node in heavy for x in map(without_views, node.operands) if isinstance(x, Map))
    after = (x for x in inner if isinstance(x, Dot) or (isinstance(x, Pick) and x.operands[0] in heavy))
    return [Cut("cut", 0, (), at=inner[x]) for x in dict.fromkeys([*before, *after]) if x in inner][:_MOST_CUTS]


def parts(region: Region, cut: Cut) -> list[Region]:
    """In the order in which they run."""
    group, buffers = region.group, dict(region.buffers)
    if region.recurrence or group.parts:
        return list(map(region.part, group.apart()))
    node, reads = group.nodes()[cut.at], [read.node for read in group.reads]
    earlier = _regions(region, reads, [node], buffers)
    return earlier + _regions(region, [*reads, node], [write.node for write in group.writes], buffers)


def _regions(whole: Region, leaves: Sequence[Node], roots: Sequence[Node], known: dict[Node, Buffer]) -> list[Region]:
    """Fuses anew what lies between the leaves and the roots. Adds the roots' buffers to those that are `known`."""
    used = set(topological(roots, leaves))
    inputs = {leaf: Input(leaf.dtype, leaf.shape, (), name=leaf.name) for leaf in leaves if leaf in used}
    outputs = (Output(x.name, x) for x in rewrite(roots, lambda node: node, dict(inputs.items())))
    with silenced():
        graph, groups = fuse(Graph(whole.name, tuple(inputs.values()), tuple(outputs)))
    twins: Mapping[Node, Node] = {**inputs, **{root: y.node for root, y in zip(roots, graph.outputs, strict=True)}}
    buffers = {twin: known[node] for node, twin in twins.items() if node in known}
    allocate(groups, buffers, whole.buckets)
    known |= {root: buffers[twins[root]] for root in roots}
    return [Region(whole.name, group, buffers, whole.buckets, whole.target) for group in groups]
