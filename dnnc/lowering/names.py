"""What kernels are called in a profiler: the function, the value that they compute, and then the schedule."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence

from dnnc.ir.graph import Graph, View
from dnnc.lowering.region import Region


def unnumbered(name: str) -> str:
    """Without the numbers that recording adds, a stack's layers have the same text, and so share their binaries."""
    return re.sub(r"\.\d+", "", name)


def distinct_names(graph: Graph, regions: Sequence[Region]) -> list[str]:
    """Only regions that are alike get the same one. A function's only region gets the function's."""
    results, names = {output.node: output.name for output in graph.outputs}, []
    taken: dict[tuple[str, bool, bool], dict[Hashable, int]] = {}
    for region in regions:
        read = {element.node for element in region.group.reads}
        computed = [node for node in reversed(region.group.nodes()) if node not in read]
        values = (results.get(node, "" if isinstance(node, View) else node.name) for node in computed)
        value = unnumbered(next(filter(None, values), "")) if regions[1:] and not region.recurrence else ""
        stem = graph.name if value in ("", graph.name) else f"{graph.name}_{value}"
        numbers = taken.setdefault((stem, bool(region.recurrence), bool(region.group.products)), {})
        kind = region.fingerprint, *(unnumbered(buffer.name) for buffer in region.buffers.values())
        number = numbers.setdefault(kind, len(numbers) + 1)
        names.append(stem if number == 1 else f"{stem}_{number}")
    return names
