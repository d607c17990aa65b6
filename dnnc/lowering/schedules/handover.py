"""Values that some blocks leave in memory for others: one for each point of some axes, or one for each piece of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dnnc.ir.expr import Shape, Size
from dnnc.ir.groups import Element
from dnnc.lowering.builder import Builder
from dnnc.lowering.emitter import Point
from dnnc.lowering.kernel import Axes, Axis
from dnnc.lowering.monoids import State
from dnnc.lowering.region import Band
from dnnc.lowering.schedules.cover import Cover
from dnnc.lowering.schedules.walk import Walk
from dnnc.lowering.target import Buffer


class Handover:
    def __init__(self, name: str, axes: Band, pieces: Size = 1) -> None:
        self.name, self.axes, self.pieces = name, axes, pieces
        self.buffers: dict[Element, list[Buffer]] = {}

    def put(self, builder: Builder, states: Mapping[Element, State], point: Point, piece: Size = 0) -> None:
        shape = (self.pieces, *(axis.extent for axis in self.axes))
        for element, state in states.items():
            self.buffers.setdefault(element, [Buffer.dense(self.name, part.dtype, shape) for part in state])
            for buffer, part in zip(self.buffers[element], state, strict=True):
                builder.store(builder.address(buffer, self._index(point, piece)), part)

    def get(self, builder: Builder, element: Element, point: Point, piece: Size = 0) -> State:
        return tuple(builder.load(builder.address(x, self._index(point, piece))) for x in self.buffers[element])

    def merged(self, builder: Builder, point: Point, rows: Axes, axis: Axis | None) -> dict[Element, State]:
        """The states of reductions over all the pieces, which `axis` runs along."""
        walk = Walk(builder, Cover(axis.size if axis else 1, self.pieces), axis)
        elements: Sequence[Element] = list(self.buffers)
        return walk.accumulate(elements, rows, lambda element, piece: self.get(builder, element, point, piece))

    def _index(self, point: Point, piece: Size) -> Shape:
        return piece, *(point[axis] for axis in self.axes)
