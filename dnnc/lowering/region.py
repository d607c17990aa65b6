"""A group together with its buffers: what a schedule needs to know of the computation's shape."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from dnnc.ir import expr
from dnnc.ir.expr import Index, Size, Symbol
from dnnc.ir.graph import Map, Node, Pick, Scan, Scatter
from dnnc.ir.groups import Element, Group
from dnnc.ir.maps import is_draw
from dnnc.ir.printer import label_nodes, print_nodes
from dnnc.lowering.builder import Builder
from dnnc.lowering.emitter import Emitter, Point
from dnnc.lowering.target import Buckets, Buffer, Target

Band = tuple[Index, ...]
"""Axes that are walked as one, from the outermost in memory to the innermost."""


@dataclass(frozen=True)
class Access:
    buffer: Buffer
    offset: Size
    elements: int
    """How many distinct ones it touches."""
    is_write: bool

    @property
    def bytes(self) -> int:
        return self.elements * self.buffer.dtype.itemsize


def stride_along(offset: Size, axis: Index, buckets: Buckets) -> float:
    """How far the first steps along `axis` move in memory. Two 4-bit values share a byte, which makes it 0.5."""
    origin: dict[Index, Size] = dict.fromkeys(expr.indices(offset), 0)
    start, one, two = (buckets.most(expr.substitute(offset, origin | {axis: steps})) for steps in range(3))
    return abs(one - start) or abs(two - start) / 2


def memory_order(offset: Size, axes: Sequence[Index], buckets: Buckets) -> Band:
    """Outermost first. Axes that do not move the offset come before the others."""
    return tuple(sorted(axes, key=lambda axis: -(stride_along(offset, axis, buckets) or float("inf"))))


def allocate(
    groups: Sequence[Group], buffers: dict[Node, Buffer], buckets: Buckets, names: Mapping[Node, str] | None = None
) -> None:
    """Adds a buffer for each value that the groups read or write, and that has none."""
    for group in groups:
        for element in group.reads + group.writes:
            if (node := element.node) not in buffers:
                name, order = (names or {}).get(node) or node.name, _natural_order(element, group, buffers, buckets)
                buffer = Buffer.dense(name or "temporary", node.dtype, node.shape, order)
                # Threads that plan at once must end up with the same one.
                buffers.setdefault(node, replace(buffer, zeroed=isinstance(node, Scatter)))


def _natural_order(write: Element, group: Group, buffers: Mapping[Node, Buffer], buckets: Buckets) -> tuple[int, ...]:
    """The order of the largest source that has all of the result's axes; else row-major.

    A product's columns take the place of its depth, so that a convolution's result lies as its input does.
    """
    order, dims = list(range(write.node.rank)), {dim: expr.indices(i) for dim, i in enumerate(write.at) if i}
    sources = [(buffers[read.node], buffers[read.node].offset(read.at)) for read in group.reads if dims]
    axes = [axis for own in dims.values() for axis in sorted(own, key=str) if axis not in group.copies]
    whole = [(buffer, offset) for buffer, offset in sources if expr.indices(offset).issuperset(axes)]
    columns = [dim for dim in dims if group.matrix and dims[dim].intersection(group.matrix[2])]
    if group.sweep and not columns:
        return tuple(order)  # the gradient sweeps along the rows' statistics
    if whole:
        _, offset = max(whole, key=lambda source: buckets.most(source[0].span))
        lying = (dim for axis in reversed(memory_order(offset, axes, buckets)) for dim in dims if axis in dims[dim])
        for place, dim in zip(reversed(dims), dict.fromkeys([*lying, *dims]), strict=True):
            order[place] = dim
    elif columns and write.node.rank > 2:
        rows = (offset for _, offset in sources if expr.indices(offset).issuperset(group.matrix[1]))
        if any(stride_along(offset, depth, buckets) == 1 for offset in rows for depth in group.depths.values()):
            order.sort(key=columns.__contains__)
    return tuple(order)


class Region:
    """Its axes are the group's, put in memory order, with neighbours merged where every access allows."""

    def __init__(
        self, name: str, group: Group, buffers: Mapping[Node, Buffer], buckets: Buckets, target: Target
    ) -> None:
        self.name, self.group, self.buckets, self.target = name, group, buckets, target
        self.buffers = {element.node: buffers[element.node] for element in group.reads + group.writes}
        self.accesses: list[Access] = []
        self._parts: dict[Index, Size] = {}
        self.unmerged: dict[Band, Band] = {(): ()}
        """The group's axes in each band."""
        self._strides: dict[tuple[Size, Index], float] = {}
        if self.recurrence:
            return
        self.accesses = [self._access(read, False) for read in group.reads]
        self.accesses += [self._access(write, True) for write in group.writes]
        steps = (expr.indices(i) for read in group.reads for i in read.at)
        self.sliding = {axis for axes in steps if axes.intersection(group.windows) for axis in axes}
        """The axes that a window moves along, and the window's own."""
        self.matrix = tuple(map(self._band, group.matrix))
        self.kept = sum(self.matrix, ()) if self.matrix else self._band(group.kept)
        self.spaces = {space: self._band(space) for space in group.spaces.values()}

    @property
    def recurrence(self) -> Scan | None:
        first = self.group.writes[0].node
        return first.operands[0] if isinstance(first, Pick) and isinstance(first.operands[0], Scan) else None

    @cached_property
    def major(self) -> list[Access]:
        """The accesses that are large enough for their pattern to matter."""
        most = max(access.elements for access in self.accesses)
        return [access for access in self.accesses if access.elements * 4 > most]

    @cached_property
    def bytes_read(self) -> int:
        """For each element. It is not 0 even where all that is read is broadcast."""
        return max(sum(access.buffer.dtype.itemsize for access in self.major if not access.is_write), 1)

    @cached_property
    def leader(self) -> Access:
        """The largest access, and of equals a read."""
        return max(self.accesses, key=lambda access: (access.elements, not access.is_write))

    @cached_property
    def ops(self) -> int:
        return sum(isinstance(node, Map) for node in self.group.nodes())

    @cached_property
    def draws(self) -> int:
        """Of random numbers, each of which is some forty instructions."""
        return sum(map(is_draw, self.group.nodes()))

    @cached_property
    def fingerprint(self) -> str:
        """The same for two regions that a config would serve alike."""
        labels = label_nodes(self.group.nodes(), named=False)
        lines = print_nodes((write.node for write in self.group.writes), {r.node for r in self.group.reads}, labels)
        for node, buffer in self.buffers.items():
            shape, strides = (list(map(self.buckets.most, sizes)) for sizes in (buffer.shape, buffer.strides))
            lines.append(f"{labels[node]}: {buffer.dtype}{list(buffer.shape)} {shape} {strides} {buffer.aligned}")
        return "\n".join(lines)

    @cached_property
    def dims(self) -> set[Symbol]:
        """Those of its values and of its scans' steps."""
        shapes = (node.shape for node in self.group.nodes())
        return expr.symbols(*itertools.chain(*shapes), *(scan.steps for scan in self.group.scans))

    @cached_property
    def ceilings(self) -> Mapping[Symbol, int]:
        """Those of the buckets' that it depends on."""
        used = self.dims | expr.symbols(*(stride for buffer in self.buffers.values() for stride in buffer.strides))
        return {symbol: ceiling for symbol, ceiling in self.buckets.ceilings.items() if symbol in used}

    def extent(self, band: Sequence[Index]) -> Size:
        return expr.product(axis.extent for axis in band)

    def most(self, band: Sequence[Index]) -> int:
        return self.buckets.most(self.extent(band))

    def stride(self, access: Access, axis: Index) -> float:
        if (key := (access.offset, axis)) not in self._strides:
            self._strides[key] = stride_along(access.offset, axis, self.buckets)
        return self._strides[key]

    def fastest(self, access: Access) -> Index | None:
        axes = (axis for band in (self.kept, *self.spaces.values()) for axis in band if self.stride(access, axis))
        return min(axes, key=lambda axis: self.stride(access, axis), default=None)

    def point(self, positions: Mapping[Index, Size]) -> Point:
        """From positions along the region's axes to those along the group's."""
        known = {axis: part for axis, part in self._parts.items() if expr.indices(part) <= positions.keys()}
        return {axis: expr.substitute(part, positions) for axis, part in known.items()}

    def point_at(self, band: Band, position: Size) -> Point:
        return self.point(self.positions(band, position))

    def positions(self, band: Band, position: Size) -> dict[Index, Size]:
        """Along each axis of a band, from a row-major position in it."""
        return dict(zip(band, expr.unflatten(position, [axis.extent for axis in band]), strict=True))

    def writes(self, space: Band, points: Sequence[Point]) -> list[tuple[Element, Buffer, Point]]:
        """The writes over one of the group's inner spaces, or over none, at each of the points."""
        elements = [write for write in self.group.writes if self.group.space_of(write) == space]
        return [(write, self.buffers[write.node], point) for point in points for write in elements]

    def part(self, group: Group) -> Region:
        """Another group, on the same buffers."""
        return Region(self.name, group, self.buffers, self.buckets, self.target)

    def emitter(self) -> Emitter:
        return Emitter(Builder(self.buckets), {read.node: self.buffers[read.node] for read in self.group.reads})

    def _access(self, element: Element, is_write: bool) -> Access:
        buffer = self.buffers[element.node]
        offset = buffer.offset(element.at)
        lookups = self.group.lookups
        visited = self.most(
            list(expr.indices(*(i for axis in expr.indices(offset) for i in lookups.get(axis, [expr.of(axis)]))))
        )
        return Access(buffer, offset, min(visited, self.buckets.most(buffer.span)), is_write)

    def _band(self, axes: Sequence[Index]) -> Band:
        if not axes:
            return ()
        # Pointwise kernels follow what they write, and reductions what they read.
        leader = max(
            self.accesses,
            key=lambda a: (
                len(expr.indices(a.offset).intersection(axes)),
                a.elements,
                a.is_write != bool(self.group.spaces),
            ),
        )
        band: list[Index] = []
        self._parts |= {axis: expr.of(axis) for axis in axes}
        for axis in (ordered := memory_order(leader.offset, axes, self.buckets)):
            if band and (merged := self._merge(band[-1], axis)):
                band[-1] = merged
            else:
                band.append(axis)
        self.unmerged[tuple(band)] = ordered
        return tuple(band)

    def _may_divide(self, access: Access) -> bool:
        """Whether it may come to divide an index, for the others to walk two axes as one."""
        return False

    def _merge(self, outer: Index, inner: Index) -> Index | None:
        merged = Index(f"{outer.name}{inner.name}", outer.extent * inner.extent)
        parts = dict(zip((outer, inner), expr.unflatten(expr.of(merged), (outer.extent, inner.extent)), strict=True))
        offsets = [expr.merge_digits(expr.substitute(access.offset, parts)) for access in self.accesses]
        plain = (at for access, at in zip(self.accesses, offsets, strict=True) if not self._may_divide(access))
        digits = (atom for offset in plain for atoms in expr.terms(offset) for atom in atoms)
        is_divided = any(isinstance(atom, expr.Digit) and merged in expr.indices(atom.base) for atom in digits)
        if is_divided or self.sliding.intersection(parts):
            return None
        self.accesses = [
            Access(a.buffer, at, a.elements, a.is_write) for a, at in zip(self.accesses, offsets, strict=True)
        ]
        self._parts = {axis: expr.substitute(part, parts) for axis, part in self._parts.items()}
        return merged
