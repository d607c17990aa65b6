"""The recurrence schedule: one persistent kernel, with the time loop inside and the states in registers.

`pieces` blocks share a tile of batch rows, and meet at a barrier to exchange values; one block alone need not. Where
a block's slice of the weights fits on chip, the products are unrolled, and the builder loads the weights ahead of the
time loop. Otherwise they stream from the L2 cache.
"""

from __future__ import annotations

import itertools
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
from dnnc.lowering.products import LEAST_TILE, flops_per_microsecond, is_plain, least_depth, multiply_add
from dnnc.lowering.region import Region
from dnnc.lowering.schedules.cell import Cell, width_of
from dnnc.lowering.schedules.config import Config, Estimates, powers_of_two
from dnnc.lowering.schedules.cover import Cover
from dnnc.lowering.schedules.walk import Walk
from dnnc.lowering.target import Buffer, next_power_of_two

_MOST_TILE = 16384
_MOST_RESIDENT_DEPTH = 256
_MOST_PLAIN_DEPTH = 64
_REDUCTION_TILE = 8192
_BARRIER_US, _LOCAL_BARRIER_US = 1.2, 0.5
_BLOCK_BYTES_PER_US = 5e4
_DEPTH_TIER = 1


def configs(region: Region) -> Estimates:
    cell, most = Cell(region), region.buckets.most
    width = max(most(width_of(state)) for state in cell.states)
    counts = dict.fromkeys(math.ceil(width / lanes) for lanes in powers_of_two(LEAST_TILE, max(width * 2, LEAST_TILE)))
    found = False
    for rows, pieces, warps, stages in itertools.product((16, 32, 64), counts, (4, 8), (0, 3)):
        config = Config("recurrence", warps, (rows,), pieces=pieces, stages=stages)
        if _is_legal(region, cell, config):
            found = True
            yield config, _estimate(region, cell, config)
    if not found:
        raise Error(f"a state of width {width} is too wide for this GPU's registers")


def build(region: Region, config: Config) -> list[Kernel]:
    cell, builder = Cell(region), Builder(region.buckets)
    tiles, teams = expr.ceildiv(cell.batch, config.lanes[0]), _teams(region, cell, config)
    team, piece = expr.unflatten(builder.block_id(teams * config.pieces), (teams, config.pieces))
    block = _Block(region, config, cell, builder, team, teams, piece)
    if teams == tiles:
        block.run(team, 0)
    else:
        with builder.loop(expr.ceildiv(tiles, teams), stages=1) as (turn, _):
            block.run(turn * teams + team, turn)
    kernel = builder.finish(f"{region.name}_recurrence", teams * config.pieces, config.warps)
    return [replace(kernel, is_cooperative=_must_meet(cell, config))]


class _Block(Emitter):
    def __init__(
        self, region: Region, config: Config, cell: Cell, builder: Builder, team: Size, teams: Size, piece: Size
    ) -> None:
        given = dict(zip(cell.scan.body.inputs, cell.scan.operands, strict=True))
        super().__init__(builder, {x: region.buffers[y] for x, y in given.items() if y in region.buffers})
        self.constants: dict[Node, Node] = {x: y for x, y in given.items() if y not in region.buffers}
        self.region, self.config, self.cell, self.team, self.piece = region, config, cell, team, piece
        self.counters = replace(Buffer.dense("arrivals", S64, (teams,)), zeroed=True)
        # The fast instructions take at least 64 rows, so a wide, flat tile is computed transposed.
        is_transposed = config.lanes[0] < 64 <= _lanes(region, cell, config, width_of(cell.states[0]))
        self.row_axis, self.column_tier = builder.tile_axis(config.lanes[0], 2 * is_transposed), 2 * (not is_transposed)
        self.columns: dict[Size, Size] = {1: 0}
        self.depth_axes: dict[int, Axis] = {}
        self.row: Size = 0
        self.time: Size = 0
        self.parity: Size = 0
        self.carried: dict[Node, Value] = {}
        self.shared: dict[Node, Buffer] = {}

    def run(self, tile: Size, turn: Size) -> None:
        builder, cell, scan = self.builder, self.cell, self.cell.scan
        self.row = builder.variable("row", tile * self.config.lanes[0] + builder.lanes(self.row_axis), cell.batch)
        initial = [self.own(state) for state in cell.states]
        carried = [Value(state.name, state.dtype, self.axes(*self.place(state))) for state in cell.states]
        rounds = cell.rounds(_is_alone(self.config))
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
            raise Error("a cell must keep the rows of the batch apart, in the first dim of each value")
        if width not in self.columns:
            lanes = _lanes(self.region, self.cell, self.config, width)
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
                raise Error("a cell must keep the rows of the batch apart, in the first dim of each value")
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
        builder, (left, right) = self.builder, node.operands
        # A result of one column is computed in every lane of a tile.
        (columns, *others) = self.axes(here[1]) or (builder.tile_axis(LEAST_TILE, self.column_tier),)
        if others or columns == self.row_axis:
            raise Error("a cell must keep the rows of the batch apart, in the first dim of each value")
        axes, depth = in_order((self.row_axis, columns)), left.shape[1]

        def add(total: Operand, start: Size, lanes: int, tile: Operand | None = None) -> Operand:
            axis = self.depth_axes.setdefault(lanes, builder.tile_axis(lanes, _DEPTH_TIER))
            position = builder.variable("k", start + builder.lanes(axis), depth)
            k = 0 if depth == 1 else position
            if isinstance(tile, Value):
                factor = builder.relabel(tile, tuple(own if own == self.row_axis else axis for own in tile.axes))
            else:
                factor = self.value(Element(left, (here[0], k)), {})
            factors = factor, self.value(Element(right, (k, here[1])), {})
            return multiply_add(builder, node, factors, total, position, (self.row_axis, axis, columns))

        total: Operand = Literal.of(0, node.dtype)
        if _is_alone(self.config) and left in self.cell.only_multiplied:
            total = add(total, 0, _lanes(self.region, self.cell, self.config, depth), self.own(left))
        elif self.config.stages == 0:
            for start, lanes in _chunks(builder.buckets.most(depth), least_depth(node)):
                total = add(total, start, lanes)
        else:
            lanes = _streamed_depth(node)
            carried = [Value("total", node.dtype, axes)]
            with builder.loop(expr.ceildiv(depth, lanes), [total], carried, self.config.stages) as (step, loop):
                loop.following = (add(loop.carried[0], step * lanes, lanes),)
            (total,) = builder.results(loop)
        return total if self.axes(here[1]) else builder.collapse("max", total, columns, "product")


def _chunks(depth: int, least: int) -> Iterator[tuple[int, int]]:
    """Tiles are powers of two: 392 is covered by 256, 128 and 16."""
    start = 0
    while start < depth:
        lanes = max(min(1 << (depth - start).bit_length() - 1, _MOST_RESIDENT_DEPTH), least)
        yield start, lanes
        start += lanes


def _streamed_depth(node: Dot) -> int:
    return max(128 // node.operands[0].dtype.itemsize, LEAST_TILE)


def _is_alone(config: Config) -> bool:
    return config.pieces == 1 and config.stages == 0


def _must_meet(cell: Cell, config: Config) -> bool:
    return config.pieces > 1 and bool(cell.rounds(False))


def _lanes(region: Region, cell: Cell, config: Config, width: Size) -> int:
    least = max(map(least_depth, cell.products), default=2)
    return max(next_power_of_two(math.ceil(region.buckets.most(width) / config.pieces)), least)


def _teams(region: Region, cell: Cell, config: Config) -> Size:
    """Blocks that wait for each other must all be running, so there are no more than multiprocessors."""
    tiles, room = expr.ceildiv(cell.batch, config.lanes[0]), region.target.multiprocessors // config.pieces
    return tiles if not _must_meet(cell, config) or region.buckets.most(tiles) <= room else room


def _weight_bytes(region: Region, cell: Cell, config: Config, node: Dot, depth: int) -> int:
    return depth * _lanes(region, cell, config, node.shape[1]) * node.operands[0].dtype.itemsize


def _is_legal(region: Region, cell: Cell, config: Config) -> bool:
    most, rows = region.buckets.most, config.lanes[0]
    widths = [width_of(node) for node in (*cell.states, *cell.products) if node.rank]
    tile = rows * max(_lanes(region, cell, config, width) for width in widths)
    if tile > _MOST_TILE or (_must_meet(cell, config) and config.pieces > region.target.multiprocessors):
        return False
    if config.stages:
        steps = (
            _weight_bytes(region, cell, config, node, _streamed_depth(node)) + rows * 128 for node in cell.products
        )
        return 0 < max(steps, default=0) * (config.stages + 1) <= region.target.shared_bytes
    depths = {node: most(node.operands[0].shape[1]) for node in cell.products}
    depths = {node: next_power_of_two(n) if config.pieces == 1 else n + LEAST_TILE for node, n in depths.items()}
    weights = sum(_weight_bytes(region, cell, config, node, depth) for node, depth in depths.items())
    lefts = {node.operands[0]: rows * depth * node.operands[0].dtype.itemsize for node, depth in depths.items()}
    is_unrollable = all(depth <= _MOST_PLAIN_DEPTH or not is_plain(node) for node, depth in depths.items())
    return is_unrollable and weights + sum(lefts.values()) + tile * 4 <= region.target.shared_bytes * 0.9


def _estimate(region: Region, cell: Cell, config: Config) -> float:
    """Microseconds a step."""
    most, rows = region.buckets.most, config.lanes[0]
    time = len(cell.rounds(_is_alone(config))) * (_BARRIER_US if config.pieces > 1 else _LOCAL_BARRIER_US)
    for node in cell.products:
        depth, lanes = most(node.operands[0].shape[1]), _lanes(region, cell, config, node.shape[1])
        busy_warps = min(rows * lanes / 256, 4) / 4
        time += 2 * rows * depth * lanes / flops_per_microsecond(node) / busy_warps * 2
        if config.stages:
            time += 0.5 + (_weight_bytes(region, cell, config, node, depth) + rows * depth * 2) / _BLOCK_BYTES_PER_US
    time += (
        sum(rows * most(width_of(x)) * x.dtype.itemsize for xs in cell.rounds(False) for x in xs)
        / _BLOCK_BYTES_PER_US
        * (config.pieces > 1)
    )
    per_thread = rows * _lanes(region, cell, config, width_of(cell.states[0])) / config.threads
    time += 0.2 + len(cell.recurrent) * (max(per_thread, 1) + config.warps / 16) * 0.004
    blocks = math.ceil(most(cell.batch) / rows) * config.pieces
    return time * math.ceil(blocks / (region.target.multiprocessors // config.pieces * config.pieces or blocks))
