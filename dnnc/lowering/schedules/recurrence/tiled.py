"""A recurrence in plain Triton tiles, for any cell, dtype and GPU.

Blocks exchange values through memory, and meet at a barrier; one block alone need not. Where a block's slice of the
weights fits on chip, the products are unrolled, and the builder loads the weights ahead of the time loop. Otherwise
they stream from the L2 cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dnnc.errors import Error
from dnnc.ir import expr
from dnnc.ir.dtypes import S64
from dnnc.ir.expr import Shape, Size
from dnnc.ir.graph import Dot, Node, operand_index, width_of
from dnnc.ir.groups import Element
from dnnc.lowering import monoids
from dnnc.lowering.builder import Builder
from dnnc.lowering.emitter import Steps
from dnnc.lowering.kernel import Axis, Literal, Operand, Value, in_order
from dnnc.lowering.products import LEAST_TILE, is_computed_transposed, least_depth, multiply_add
from dnnc.lowering.schedules.cover import Cover
from dnnc.lowering.schedules.recurrence.sharding import Sharding
from dnnc.lowering.schedules.recurrence.step import ROWS_APART, Block
from dnnc.lowering.schedules.walk import Walk
from dnnc.lowering.target import Buffer, next_power_of_two

_MOST_RESIDENT_DEPTH = 256
_REDUCTION_TILE = 8192
_DEPTH_TIER = 1


class TiledBlock(Block):
    def __init__(self, sharding: Sharding, builder: Builder, team: Size, piece: Size) -> None:
        cell, config = sharding.cell, sharding.config
        super().__init__(sharding.region, cell, builder, piece, *sharding.sharing)
        self.sharding, self.config, self.team = sharding, config, team
        is_transposed = is_computed_transposed(config.lanes[0], sharding.lanes(cell.unit(cell.states[0])))
        self.row_axis, self.column_tier = builder.tile_axis(config.lanes[0], 2 * is_transposed), 2 * (not is_transposed)
        self._own_columns: dict[Size, Size] = {}
        self._depth_axes: dict[int, Axis] = {}
        self._exchanges = {x: Buffer.dense(x.name or "shared", x.dtype, (2, *x.shape)) for x in self.shared}
        """Twice over, so that a block that is a step ahead overwrites nothing that another still reads."""

    def rows(self, tile: Size) -> Size:
        position = tile * self.config.lanes[0] + self.builder.lanes(self.row_axis)
        return self.builder.variable("row", position, self.cell.batch)

    def columns(self, unit: Size) -> Size:
        if unit not in self._own_columns:
            builder, lanes = self.builder, self.sharding.lanes(unit)
            axis = builder.tile_axis(lanes, self.column_tier)
            self._own_columns[unit] = builder.variable("col", self.piece * lanes + builder.lanes(axis), unit)
        return self._own_columns[unit]

    def exchange(self) -> None:
        builder, pieces, rounds = self.builder, self.config.pieces, self.cell.rounds(self.shared, self.cell.products)
        counters = replace(Buffer.dense("arrivals", S64, (self.sharding.teams,)), zeroed=True)
        meetings = 0
        self.fetch()
        for nodes, products in rounds:
            for node, values in [(node, self.own(node)) for node in nodes]:
                self.store(node, values, self._exchanges[node], self.step % 2)
            if nodes:
                meetings += 1
                count = self.count * sum(bool(nodes) for nodes, _ in rounds) + meetings
                builder.meet(builder.address(counters, (self.team,)) if pieces > 1 else None, count * pieces)
            self.exchanged.update(nodes)
            for node in products:
                assert isinstance(node, Dot)
                self.held |= {(node, part): total for part, total in enumerate(self._product(node))}

    def read_shared(self, node: Node, index: Shape) -> Operand:
        return self.builder.load(self.builder.address(self._exchanges[node], (self.step % 2, self.row, *index)))

    def _contraction(self, element: Element, here: Shape) -> Steps:
        yield from ()
        builder, node, axes = self.builder, element.reduce, self.builder.axes(self.row, *here)
        count = expr.product(node.extents)
        room = max(_REDUCTION_TILE // math.prod(axis.size for axis in axes), 1)
        cover = Cover(min(next_power_of_two(builder.buckets.most(count)), room), count)

        def state_at(_: Element, position: Size) -> monoids.State:
            index = operand_index(node, node.operands[0], here, expr.unflatten(position, node.extents))
            x = self.value(Element(node.operands[0], index), {})
            if x.dtype.is_float and builder.is_loaded(x):
                # Triton takes a state that is joined with a reduction of a load for an accumulator that no step reads.
                x = builder.apply("add", x, Literal.of(0, x.dtype), name="term")
            return monoids.lift(builder, node, x, position)

        return Walk(builder, cover, builder.axis(cover.lanes, tier=3)).accumulate([element], axes, state_at)[element]

    def _product(self, node: Dot) -> Sequence[Operand]:
        """All its parts together, since they share the left factor."""
        builder, cell, (left, right) = self.builder, self.cell, node.operands
        if not cell.has_rows(left):
            raise Error(ROWS_APART)
        wanted = [self.place(node, part)[1] for part in cell.parts(node)]
        # A result of one column is computed in every lane of a tile.
        (columns,) = builder.axes(wanted[0]) or (builder.tile_axis(LEAST_TILE, self.column_tier),)
        depth = left.shape[1]

        def add(totals: Sequence[Operand], start: Size, lanes: int, tile: Operand | None = None) -> tuple[Operand, ...]:
            axis = self._depth_axes.setdefault(lanes, builder.tile_axis(lanes, _DEPTH_TIER))
            if tile is None:
                position = builder.variable("k", start + builder.lanes(axis), depth)
            else:
                position = start + builder.variable("k", builder.lanes(axis), cell.unit(left))
            k = 0 if depth == 1 else position
            if isinstance(tile, Value):
                tile = builder.relabel(tile, tuple(own if own == self.row_axis else axis for own in tile.axes))
            factor = tile or self.value(Element(left, (self.row, k)), {})
            pairs = ((factor, self.value(Element(right, (k, column)), {})) for column in wanted)
            return tuple(
                multiply_add(builder, node, pair, total, position, (self.row_axis, axis, columns))
                for pair, total in zip(pairs, totals, strict=True)
            )

        totals: Sequence[Operand] = [Literal.of(0, node.dtype)] * len(wanted)
        if self.sharding.is_alone:
            for part, tile in enumerate(self.own(left)):
                totals = add(totals, part * cell.unit(left), self.sharding.lanes(cell.unit(left)), tile)
        elif self.config.stages == 0:
            for start, lanes in _chunks(builder.buckets.most(depth), least_depth(node)):
                totals = add(totals, start, lanes)
        else:
            lanes = self.sharding.streamed_depth(node)
            carried = [Value("total", node.dtype, in_order((self.row_axis, columns)))] * len(wanted)
            with builder.loop(expr.ceildiv(depth, lanes), totals, carried, self.config.stages) as (step, loop):
                loop.following = add(loop.carried, step * lanes, lanes)
            totals = builder.results(loop)
        return totals if width_of(node) != 1 else [builder.collapse("max", totals[0], columns, "product")]


def _chunks(depth: int, least: int) -> Iterator[tuple[int, int]]:
    """Tiles are powers of two: 392 is covered by 256, 128 and 16."""
    start = 0
    while start < depth:
        lanes = max(min(1 << (depth - start).bit_length() - 1, _MOST_RESIDENT_DEPTH), least)
        yield start, lanes
        start += lanes
