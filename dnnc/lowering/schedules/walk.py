"""How a block's lanes cover its piece of a row."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dnnc.ir import expr
from dnnc.ir.expr import Size
from dnnc.ir.graph import Reduce
from dnnc.ir.groups import Element
from dnnc.lowering import monoids
from dnnc.lowering.builder import Builder
from dnnc.lowering.kernel import Axes, Axis, Operand, in_order
from dnnc.lowering.monoids import Partial, State
from dnnc.lowering.region import Band, Region
from dnnc.lowering.schedules.cover import Cover
from dnnc.lowering.target import VECTOR_BYTES

Chunk = tuple[Size, Axis | None]
"""Positions in the row, and the tile axis that they run along."""

_SHORTEST_RAGGED = 512


def ragged_start(region: Region, band: Band) -> Size | None:
    """Where each row starts in memory, if the rows are long and start or end off a vector's boundary."""
    if len(band) != 1 or region.buckets.least(band[0].extent) < _SHORTEST_RAGGED:
        return None
    for access in region.major:
        if access.buffer.aligned and expr.terms(access.offset).get((band[0],)) == 1:
            start = access.offset - expr.of(band[0])
            width = VECTOR_BYTES // access.buffer.dtype.itemsize
            is_even = math.gcd(expr.content(start), expr.content(band[0].extent)) % width == 0
            return start if not is_even and expr.indices(start) <= set(region.kept) else None
    return None


@dataclass(frozen=True)
class Walk:
    """Each step takes `unroll` tiles, and the row's pieces take turns at steps.

    A ragged row is walked from its first whole vector to its last, and its two ends are a small tile of their own.
    """

    builder: Builder
    cover: Cover
    axis: Axis | None
    unroll: int = 1
    piece: Size = 0
    pieces: Size = 1
    ragged: tuple[Size, Axis | None] | None = None
    """The row's start in memory, and the axis for its ends."""

    @staticmethod
    def edge_lanes(region: Region) -> int:
        return 2 * VECTOR_BYTES // min(access.buffer.dtype.itemsize for access in region.major)

    @property
    def steps(self) -> Size:
        return expr.ceildiv(self.cover.tiles, self.unroll * self.pieces)

    @property
    def is_resident(self) -> bool:
        most = self.builder.buckets.most
        return most(self.cover.tiles) <= self.unroll * most(self.pieces)

    def chunks(self, step: Size) -> list[Chunk]:
        builder = self.builder
        first = (step * self.pieces + self.piece) * self.unroll
        tiles = [first + chunk for chunk in range(min(self.unroll, builder.buckets.most(self.cover.tiles)))]
        if self.ragged is None:
            return [(self.cover.position(builder, "col", tile, self.axis), self.axis) for tile in tiles]
        places = [tile * self.cover.lanes + builder.lanes(self.axis) for tile in tiles]
        start, low, high, _ = self._vectors()
        return [(self._position(low + at - start, (high - low - 1 - at,)), self.axis) for at in places]

    def edges(self) -> list[Chunk]:
        if self.ragged is None:
            return []
        start, low, high, width = self._vectors()
        lane = self.builder.lanes(self.ragged[1])
        at = low - width + lane + lane // width * (high - low) - start
        return [
            (self._position(at, expr.open_conditions([at, self.cover.length - 1 - at, -self.piece])), self.ragged[1])
        ]

    def accumulate(
        self,
        elements: Sequence[Element],
        rows: Axes,
        state_at: Callable[[Element, Size], State],
        are_single: bool = False,
        visit: Callable[[Sequence[Chunk]], None] = lambda _: None,
    ) -> dict[Element, State]:
        """The states of reductions over the whole walk, for a tile of rows.

        If the states at its positions `are_single` elements', all rows have one count. `visit` follows each step.
        """
        builder = self.builder

        def partials(element: Element, chunks: Sequence[Chunk]) -> list[Partial]:
            return [Partial(state_at(element, at), builder.valid(at), axis) for at, axis in chunks]

        if self.is_resident:
            gathered = {element: partials(element, self.chunks(0)) for element in elements}
        else:
            along = (self.axis,) if self.axis else ()
            axes, counted = in_order({*rows, *along}), along if are_single else None
            initial = [part for element in elements for part in monoids.empty_state(element.reduce)]
            carried = [value for element in elements for value in monoids.accumulators(element.reduce, axes, counted)]
            with builder.loop(self.steps, initial, carried) as (step, loop):
                for element, running in monoids.deal(elements, loop.carried):
                    # Each lane keeps its own state until the loop ends.
                    fresh = [replace(partial, axis=None) for partial in partials(element, self.chunks(step))]
                    loop.following += monoids.combine(builder, element.reduce, [Partial(running), *fresh])
                visit(self.chunks(step))
            gathered = {
                e: [Partial(state, None, self.axis)] for e, state in monoids.deal(elements, builder.results(loop))
            }
        states = {}
        for element in elements:
            count = self.count(element.reduce) if are_single else None
            every = gathered[element] + partials(element, self.edges())
            states[element] = monoids.combine(builder, element.reduce, every, count=count)
        visit((self.chunks(0) if self.is_resident else []) + self.edges())
        return states

    def count(self, node: Reduce) -> Operand | None:
        """How many positions it has, if the reduction needs that and a formula gives it."""
        builder, cover = self.builder, self.cover
        if node.monoid != "moments" or (self.pieces != 1 and (cover.lines != 1 or self.ragged)):
            return None
        total = builder.index(cover.length * cover.lines, "count")
        if self.pieces != 1:
            step = cover.lanes * self.unroll
            rounds, rest = cover.length // (step * self.pieces), cover.length % (step * self.pieces)
            last = builder.apply("max", builder.index(rest - self.piece * step), builder.index(0))
            last = builder.apply("min", last, builder.index(step))
            total = builder.apply("add", builder.index(rounds * step), last, name="count")
        return builder.apply("cast", total, dtype=node.dtype, name="count")

    def _vectors(self) -> tuple[Size, Size, Size, int]:
        """The row's start, where its whole vectors begin and end, and their width."""
        assert self.ragged is not None
        start, axis = self.ragged
        width = axis.size // 2 if axis else 1
        return start, expr.ceildiv(start, width) * width, (start + self.cover.length) // width * width, width

    def _position(self, value: Size, valid: tuple[Size, ...]) -> Size:
        return self.builder.variable("col", value, self.cover.length, valid, inline=True)
