"""The recurrence schedule: one persistent kernel, with the time loop inside and the states in registers.

`pieces` blocks share a tile of batch rows, and meet at a barrier to exchange values; one block alone need not. Where
a block's slice of the weights fits on chip, the products are unrolled, and the builder loads the weights ahead of the
time loop. Otherwise they stream from the L2 cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dnnc.errors import Error
from dnnc.ir import expr
from dnnc.ir.dtypes import S64
from dnnc.ir.expr import Shape, Size
from dnnc.ir.graph import Dot, Map, Node, operand_index
from dnnc.ir.groups import Element
from dnnc.lowering import monoids
from dnnc.lowering.builder import Builder
from dnnc.lowering.emitter import Emitter, Steps
from dnnc.lowering.kernel import Axes, Axis, Kernel, Literal, Operand, Value, in_order, joint_axes
from dnnc.lowering.products import LEAST_TILE, is_computed_transposed, least_depth, multiply_add
from dnnc.lowering.region import Region
from dnnc.lowering.schedules.cell import Cell, width_of
from dnnc.lowering.schedules.config import Config
from dnnc.lowering.schedules.cover import Cover
from dnnc.lowering.schedules.sharding import Sharding
from dnnc.lowering.schedules.walk import Walk
from dnnc.lowering.target import Buffer, next_power_of_two

_MOST_RESIDENT_DEPTH = 256
_REDUCTION_TILE = 8192
_DEPTH_TIER = 1
_ROWS_APART = "a cell must keep the rows of the batch apart, in the first dim of each value"


def build(region: Region, config: Config) -> list[Kernel]:
    sharding, builder = Sharding(region, Cell(region), config), Builder(region.buckets)
    tiles, teams = sharding.tiles, sharding.teams
    team, piece = expr.unflatten(builder.block_id(teams * config.pieces), (teams, config.pieces))
    block = _Block(sharding, builder, team, piece)
    if teams == tiles:
        block.run(team, 0)
    else:
        with builder.loop(expr.ceildiv(tiles, teams), stages=1) as (turn, _):
            block.run(turn * teams + team, turn)
    kernel = builder.finish(f"{region.name}_recurrence", teams * config.pieces, config.warps)
    return [replace(kernel, is_cooperative=sharding.must_meet)]


class _Block(Emitter):
    def __init__(self, sharding: Sharding, builder: Builder, team: Size, piece: Size) -> None:
        region, cell, config = sharding.region, sharding.cell, sharding.config
        given = dict(zip(cell.scan.body.inputs, cell.scan.operands, strict=True))
        super().__init__(builder, {x: region.buffers[y] for x, y in given.items() if y in region.buffers})
        self.constants: dict[Node, Node] = {x: y for x, y in given.items() if y not in region.buffers}
        self.sharding, self.config, self.cell, self.team, self.piece = sharding, config, cell, team, piece
        self.counters = replace(Buffer.dense("arrivals", S64, (sharding.teams,)), zeroed=True)
        is_transposed = is_computed_transposed(config.lanes[0], sharding.lanes(width_of(cell.states[0])))
        self.row_axis, self.column_tier = builder.tile_axis(config.lanes[0], 2 * is_transposed), 2 * (not is_transposed)
        self.columns: dict[Size, Size] = {1: 0}
        self.depth_axes: dict[int, Axis] = {}
        self.row: Size = 0
        self.time: Size = 0
        self.parity: Size = 0
        self.carried: dict[Node, Value] = {}
        self.totals: dict[tuple[Element, int], Operand] = {}
        self.shared: dict[Node, Buffer] = {}

    def run(self, tile: Size, turn: Size) -> None:
        builder, cell, scan = self.builder, self.cell, self.cell.scan
        self.row = builder.variable("row", tile * self.config.lanes[0] + builder.lanes(self.row_axis), cell.batch)
        initial = [self.own(state) for state in cell.states]
        carried = [Value(state.name, state.dtype, self.axes(*self.place(state))) for state in cell.states]
        rounds = cell.rounds(self.sharding.is_alone)
        with builder.loop(scan.steps, initial, carried, stages=1) as (step, loop):
            self.time, self.parity = scan.steps - 1 - step if scan.reverse else step, step % 2
            self.carried = dict(zip(cell.states, loop.carried, strict=True))
            self.prefetch()
            for number, nodes in enumerate(rounds, 1):
                self.exchange(nodes, (turn * scan.steps + step) * len(rounds) + number)
            loop.following = tuple(map(self.own, cell.following))
            for node, buffer in cell.outputs:
                self.store(node, self.own(node), buffer, self.time)
        for state, value, final in zip(cell.states, builder.results(loop), cell.finals, strict=True):
            if final is not None:
                self.store(state, value, final)

    def prefetch(self) -> None:
        """This step's inputs do not depend on the other blocks, so they load while it waits for them."""
        cell = self.cell
        for node in (node for node in cell.nodes if node in cell.recurrent and isinstance(node, Map)):
            for operand in node.operands:
                if operand not in cell.recurrent and operand.shape == node.shape and cell.is_computed_in_place(node):
                    self.own(operand)

    def exchange(self, nodes: Sequence[Node], count: Size) -> None:
        """There are two buffers, so that a block that is a step ahead overwrites nothing that another still reads."""
        buffers = {node: Buffer.dense(node.name or "shared", node.dtype, (2, *node.shape)) for node in nodes}
        for node, value in [(node, self.own(node)) for node in nodes]:
            self.store(node, value, buffers[node], self.parity)
        counter = self.builder.address(self.counters, (self.team,)) if self.config.pieces > 1 else None
        self.builder.meet(counter, count * self.config.pieces)
        self.shared |= buffers

    def place(self, node: Node) -> Shape:
        """The index of this block's own part of a value."""
        builder, width = self.builder, width_of(node)
        if not node.rank or node.shape[0] != self.cell.batch:
            raise Error(_ROWS_APART)
        if width not in self.columns:
            lanes = self.sharding.lanes(width)
            axis = builder.tile_axis(lanes, self.column_tier)
            self.columns[width] = builder.variable("col", self.piece * lanes + builder.lanes(axis), width)
        return self.row, *expr.unflatten(self.columns[width], node.shape[1:])

    def own(self, node: Node) -> Operand:
        return self.value(Element(node, self.place(node)), {})

    def axes(self, *index: Size) -> Axes:
        return joint_axes(map(self.builder.index, index))

    def store(self, node: Node, value: Operand, buffer: Buffer, *leading: Size) -> None:
        """Every block of a team has all of a value of width 1, and the first stores it."""
        place = self.place(node)
        once = expr.open_conditions([-self.piece] * (width_of(node) == 1))
        self.builder.store(
            self.builder.address(buffer, (*leading, *place), self.builder.validity(*place) + once), value
        )

    def _steps(self, element: Element, here: Shape) -> Steps:
        builder, node = self.builder, element.node
        if node in self.constants and node not in self.carried:
            return (yield Element(self.constants[node], ()))
        if node in self.cell.sequences:
            return (builder.load(builder.address(self.buffers[node], (self.time, *here))),)
        if node in self.carried or node in self.shared:
            place = self.place(node)
            if here[0] != self.row and self.cell.batch != 1:
                raise Error(_ROWS_APART)
            if expr.flatten(here[1:], node.shape[1:]) != expr.flatten(place[1:], node.shape[1:]):
                return (builder.load(builder.address(self.shared[node], (self.parity, self.row, *here[1:]))),)
            if node in self.carried:
                return (self.carried[node],)
        return (yield from super()._steps(element, here))

    def _contraction(self, element: Element, here: Shape) -> Steps:
        yield from ()
        return (self._product(element.node, here),) if isinstance(element.node, Dot) else self._reduction(element, here)

    def _reduction(self, element: Element, here: Shape) -> monoids.State:
        builder, node, axes = self.builder, element.reduce, self.axes(self.row, *here)
        count = expr.product(node.extents)
        room = max(_REDUCTION_TILE // math.prod(axis.size for axis in axes), 1)
        cover = Cover(min(next_power_of_two(builder.buckets.most(count)), room), count)

        def state_at(_: Element, position: Size) -> monoids.State:
            index = operand_index(node, node.operands[0], here, expr.unflatten(position, node.extents))
            return monoids.lift(builder, node, self.value(Element(node.operands[0], index), {}), position)

        return Walk(builder, cover, builder.axis(cover.lanes, tier=3)).accumulate([element], axes, state_at)[element]

    def _product(self, node: Dot, here: Shape) -> Operand:
        """Products of one factor, a cell's gates say, are computed together."""
        if (key := (Element(node, here), self.builder.scope)) not in self.totals:
            nodes = self.cell.siblings(node) if here[1] == self.columns.get(node.shape[1]) else [node]
            for sibling, total in zip(nodes, self._products(nodes, here), strict=True):
                self.totals[Element(sibling, here), self.builder.scope] = total
        return self.totals[key]

    def _products(self, nodes: Sequence[Dot], here: Shape) -> Sequence[Operand]:
        builder, left = self.builder, nodes[0].operands[0]
        # A result of one column is computed in every lane of a tile.
        (columns, *others) = self.axes(here[1]) or (builder.tile_axis(LEAST_TILE, self.column_tier),)
        if others or columns == self.row_axis:
            raise Error(_ROWS_APART)
        depth = left.shape[1]

        def add(totals: Sequence[Operand], start: Size, lanes: int, tile: Operand | None = None) -> tuple[Operand, ...]:
            axis = self.depth_axes.setdefault(lanes, builder.tile_axis(lanes, _DEPTH_TIER))
            position = builder.variable("k", start + builder.lanes(axis), depth)
            k, axes = 0 if depth == 1 else position, (self.row_axis, axis, columns)
            if isinstance(tile, Value):
                factor = builder.relabel(tile, tuple(own if own == self.row_axis else axis for own in tile.axes))
            else:
                factor = self.value(Element(left, (here[0], k)), {})
            weights = (self.value(Element(node.operands[1], (k, here[1])), {}) for node in nodes)
            return tuple(
                multiply_add(builder, node, (factor, weight), total, position, axes)
                for node, weight, total in zip(nodes, weights, totals, strict=True)
            )

        totals: Sequence[Operand] = [Literal.of(0, node.dtype) for node in nodes]
        if self.sharding.is_alone and left in self.cell.only_multiplied:
            totals = add(totals, 0, self.sharding.lanes(depth), self.own(left))
        elif self.config.stages == 0:
            for start, lanes in _chunks(builder.buckets.most(depth), least_depth(nodes[0])):
                totals = add(totals, start, lanes)
        else:
            lanes = self.sharding.streamed_depth(nodes[0])
            carried = [Value("total", node.dtype, in_order((self.row_axis, columns))) for node in nodes]
            with builder.loop(expr.ceildiv(depth, lanes), totals, carried, self.config.stages) as (step, loop):
                loop.following = add(loop.carried, step * lanes, lanes)
            totals = builder.results(loop)
        return (
            totals if self.axes(here[1]) else [builder.collapse("max", total, columns, "product") for total in totals]
        )


def _chunks(depth: int, least: int) -> Iterator[tuple[int, int]]:
    """Tiles are powers of two: 392 is covered by 256, 128 and 16."""
    start = 0
    while start < depth:
        lanes = max(min(1 << (depth - start).bit_length() - 1, _MOST_RESIDENT_DEPTH), least)
        yield start, lanes
        start += lanes
