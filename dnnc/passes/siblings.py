"""Joins groups that walk the same large tensor, so that it is read once.

Two with the same rows become one plain group, and so do a pointwise one and a reduction. One that keeps
other axes becomes a guest: a column sum beside row sums, or sums for each channel under sums over a group of channels.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from dnnc.ir.expr import Index, Shape, indices, locate, of, terms
from dnnc.ir.graph import Node, Reduce
from dnnc.ir.groups import Element, Group

Join: TypeAlias = Callable[[Group, Group], Group | None]
"""Of two groups over the same axes, the earlier one first."""

_MOST_TRIED = 4
_MOST_REDUCTIONS = 6


def join_siblings(groups: Sequence[Group]) -> Sequence[Group]:
    """Takes and gives them in an order in which they can run."""
    return _joined(_joined(groups, _as_one), _as_guest)


def _joined(groups: Sequence[Group], join: Join) -> list[Group]:
    """A pair runs where one of the two did: the first, if all that the second needs is there, or else the second."""
    placed: dict[int, Group] = {}
    written: dict[Node, int] = {}
    needed: set[int] = set()
    walkers: dict[Node, list[int]] = defaultdict(list)
    for place, group in enumerate(groups):
        sources = {written[read.node] for read in group.reads if read.node in written}
        nearest = (other for node, _ in _walked(group) for other in walkers[node][-_MOST_TRIED:])
        for other in sorted(placed.keys() & set(nearest), reverse=True):
            is_ready = max(sources, default=other) <= other
            if (is_ready or other not in needed) and (pair := _pair(placed[other], group, join)):
                if not is_ready:
                    del placed[other]
                sources.discard(other)
                place, group = other if is_ready else place, pair
                break
        placed[place] = group
        needed |= sources
        written |= dict.fromkeys((write.node for write in group.writes), place)
        for node, _ in _walked(group):
            walkers[node].append(place)
    return list(placed.values())


def _walked(group: Group) -> list[Element]:
    """The reads and writes that span its nest, if that has only maps and reductions."""
    is_plain = not (group.matrix or group.windows or group.lookups or group.scans or group.scatters or group.guest)
    return [element for element in group.reads + group.writes if is_plain and _walks(group, element)]


def _walks(group: Group, element: Element) -> bool:
    return bool(axes := {*group.kept, *_widest(group)}) and indices(*element.at) == axes


def _widest(group: Group) -> tuple[Index, ...]:
    return max(group.spaces.values(), key=len, default=())


def _pair(first: Group, second: Group, join: Join) -> Group | None:
    """One that has no more axes than those of the shared tensor takes the other's names for them."""
    if len(first.reductions + second.reductions) > _MOST_REDUCTIONS:
        return None
    shared = ((a.at, b.at) for a in _walked(first) for b in _walked(second) if a.node is b.node)
    for one, other in shared:
        if len(first.spaces) <= 1 and (names := _names(one, other)):
            return join(first.renamed(names), second)
    return None


def _names(index: Shape, wanted: Shape) -> dict[Index, Index] | None:
    """For each axis in the index, the one that has its place in the other."""

    def axes(at: Shape) -> Iterator[Index]:
        parts = (part for i in at for part in sorted(terms(i).items(), key=lambda part: part[1]))
        return (atom for atoms, _ in parts for atom in atoms if isinstance(atom, Index))

    names = dict(zip(axes(index), axes(wanted), strict=False))
    is_alike = all(old.extent == new.extent for old, new in names.items()) and names.keys() == indices(*index)
    is_alike = is_alike and len(set(names.values())) == len(names)
    return names if is_alike and locate(index, {old: of(new) for old, new in names.items()}) == wanted else None


def _as_one(first: Group, second: Group) -> Group | None:
    handed, (other, reducing) = _handed(first, second), sorted((first, second), key=lambda group: len(group.spaces))
    if other.spaces:
        fits = other.spaces == reducing.spaces and not handed and _only_reduces(other) == _only_reduces(reducing)
    else:
        fits = (
            handed <= set(first.writes) and all(_walks(second, x) for x in handed)
            if handed
            else _only_reduces(reducing)
        )
    if not fits or len(reducing.spaces) != 1:
        return None
    reductions = list(dict.fromkeys(first.reductions + second.reductions))
    return replace(_together(first, second), kept=reducing.kept, spaces=reducing.spaces, reductions=reductions)


def _as_guest(first: Group, second: Group) -> Group | None:
    for guest, host in ((first, second), (second, first)):
        if _only_reduces(guest) and host.kept and host.reductions and not _only_reduces(host):
            inner, handed = tuple(axis for axis in _widest(host) if axis in guest.kept), _handed(first, second)
            if set(guest.kept) == set(_widest(host)):
                fits = len(host.spaces) == 1 and (host is first or not handed) and handed <= set(first.writes)
            else:
                fits = guest is first and set(host.kept) < set(guest.kept) and _sums_up(host, inner, guest)
            if fits:
                both = _together(first, second)
                return replace(host, writes=host.writes + guest.writes, reads=both.reads, parts=both.parts, guest=guest)
    return None


def _sums_up(host: Group, inner: tuple[Index, ...], guest: Group) -> bool:
    """Whether the host reduces over just the inner axes that the guest keeps, and reads its results only there."""
    short = host.spaces.get(tuple(axis.extent for axis in inner))
    if not short or len(host.spaces) != 2 or any(host.space_of(element) != short for element in host.reductions):
        return False
    same = dict(zip(short, map(of, inner), strict=True))
    return all(Element(node, locate(at, same)) in guest.writes for node, at in _handed(guest, host))


def _only_reduces(group: Group) -> bool:
    """In one pass over one space."""
    if len(group.spaces) != 1 or not group.reductions or any(map(group.space_of, group.writes)):
        return False
    reduced = replace(group, writes=list(map(group.reduced_element, group.reductions)))
    return not any(isinstance(node, Reduce) for node in reduced.nodes())


def _handed(first: Group, second: Group) -> set[Element]:
    """What the second reads of the first's results."""
    results = {write.node for write in first.writes}
    return {read for read in second.reads if read.node in results}


def _together(first: Group, second: Group) -> Group:
    handed = _handed(first, second)
    reads = dict.fromkeys(read for read in second.reads + first.reads if read not in handed)
    return replace(second, writes=second.writes + first.writes, reads=list(reads), parts=(first, second))
