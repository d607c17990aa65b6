"""The order of the groups in a graph with scans. Each function takes and gives them in one in which they can run."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence

from dnnc.ir.graph import Dot, Scan
from dnnc.ir.groups import Group
from dnnc.passes.uses import likely_size


def pair_scans(groups: Sequence[Group]) -> Sequence[Group]:
    """Joins two scans that are alike and independent, a layer's two directions say, to run side by side."""
    kinds = {group: kind for group in groups if group.scans and (kind := _kind(group.scans[0]))}
    while kinds:
        first, earlier = next(iter(kinds)), _earlier_scans(groups)
        kind = kinds.pop(first)
        twins = (x for x in kinds if kinds[x] == kind and first not in earlier[x] and x not in earlier[first])
        if second := next(twins, None):
            del kinds[second]
            pair = Group((), (), writes=first.writes + second.writes, reads=first.reads + second.reads)
            joined = [pair if group is first else group for group in groups if group is not second]
            groups = _with_sources(joined, _sources(joined))
    return groups


def around_scans(groups: Sequence[Group]) -> Sequence[Group]:
    """Results come as soon as their last scan has run, the small ones first, so that little is alive at once."""
    places = {group: place for place, group in enumerate(groups) if group.scans}
    if not places:
        return groups
    earlier, sources = _earlier_scans(groups), _sources(groups)
    read = {source for group in groups for source in sources[group]}

    def turn(group: Group) -> tuple[int, int]:
        last = max(map(places.__getitem__, earlier[group]), default=-1)
        return last, likely_size(group.writes[0].node.shape)

    return _with_sources(sorted((group for group in groups if group not in read), key=turn), sources)


def _kind(scan: Scan) -> Hashable:
    """None without products: such a scan fills the GPU by itself, or costs little."""
    products = tuple((x.dtype, x.shape) for node in scan.body.nodes() if isinstance(node, Dot) for x in node.operands)
    states = tuple(state.shape for state in scan.body.inputs[scan.sequences : scan.sequences + scan.states])
    return (scan.steps, states, products) if products else None


def _sources(groups: Sequence[Group]) -> Mapping[Group, list[Group]]:
    writers = {write.node: group for group in groups for write in group.writes}
    return {group: [writers[read.node] for read in group.reads if read.node in writers] for group in groups}


def _earlier_scans(groups: Sequence[Group]) -> Mapping[Group, frozenset[Group]]:
    """For each group, those with scans that it depends on, itself included."""
    earlier: dict[Group, frozenset[Group]] = {}
    for group, sources in _sources(groups).items():
        earlier[group] = frozenset([group] if group.scans else []).union(*(earlier[source] for source in sources))
    return earlier


def _with_sources(roots: Iterable[Group], sources: Mapping[Group, list[Group]]) -> list[Group]:
    """The roots in order, each after whatever it still needs."""
    ordered: dict[Group, None] = {}
    stack = list(roots)[::-1]
    while stack:
        if missing := [source for source in sources[stack[-1]] if source not in ordered]:
            stack += missing[::-1]
        else:
            ordered[stack.pop()] = None
    return list(ordered)
