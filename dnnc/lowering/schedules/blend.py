"""The blend schedule, which is attention's: a block takes a tile of rows, and sweeps along their scores.

Each step computes a tile of the scores, and multiplies what is made of them into the totals. Under a softmax the totals
are relative to the greatest score so far, and shrink when that grows. With few rows, blocks share the sweep.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from dnnc.ir import expr
from dnnc.ir.dtypes import F32
from dnnc.ir.expr import Shape, Size, locate
from dnnc.ir.graph import Const, Map, Reduce, View, guards_at, operand_index
from dnnc.ir.groups import Element
from dnnc.ir.products import parts_of
from dnnc.lowering import monoids
from dnnc.lowering.emitter import Point
from dnnc.lowering.kernel import Kernel, Literal, Operand, Value
from dnnc.lowering.monoids import Partial, State
from dnnc.lowering.products import awaited, prepared
from dnnc.lowering.region import Region
from dnnc.lowering.scalars import convert, scalar_op
from dnnc.lowering.schedules.blend_cost import Sweeping, configs, depth_tiles, matrices_at_once
from dnnc.lowering.schedules.config import Config
from dnnc.lowering.schedules.support import Stretch, Support, vanishing_guards
from dnnc.lowering.target import Buffer, next_power_of_two
from dnnc.lowering.widening import Widening

__all__ = ["build", "configs"]


def build(region: Region, config: Config) -> list[Kernel]:
    assert isinstance(config, Sweeping)
    first, *others = _kernels(region, config)
    return [replace(first, registers=config.registers, loads_early=config.registers > 0), *others]


def _kernels(region: Region, config: Sweeping) -> list[Kernel]:
    block = _Sweep(region, config)
    totals, softmax = block.sweep()
    if config.pieces == 1:
        return [block.finish(totals, softmax, "blend")]
    builder, shape = block.builder, (config.pieces, *map(region.extent, region.matrix))
    partials = [Buffer.dense("partial", x.dtype, shape) for x in totals]
    partials += [Buffer.dense("partial", x.dtype, shape[:-1]) for x in softmax]
    for buffer, value in zip(partials, (*totals, *softmax), strict=True):
        index = (block.piece, *block.index)[: len(buffer.shape)]
        builder.store(builder.address(buffer, index, builder.validity(*index)), value)
    return [
        builder.finish(f"{region.name}_blend_partial", block.blocks, config.warps),
        _merge(region, config, partials),
    ]


def _merge(region: Region, config: Config, partials: Sequence[Buffer]) -> Kernel:
    block = _Block(region, Config("blend", 4, (1, next_power_of_two(config.pieces), config.lanes[2])))
    builder, axis, count = block.builder, block.sweep_axis, len(region.group.products)
    piece = builder.variable("piece", builder.lanes(axis), config.pieces)
    parts = [builder.load(builder.address(x, (piece, *block.index)[: len(x.shape)])) for x in partials]
    totals, softmax = parts[:count], tuple(parts[count:])
    if block.softmax:
        top, softmax = (
            softmax[0],
            monoids.combine(builder, block.softmax, [Partial(softmax, builder.valid(piece), axis)]),
        )
        totals = [builder.apply("mul", x, convert(builder, block.exp(top, softmax[0]), x.dtype)) for x in totals]
    totals = [builder.collapse("add", builder.select(builder.valid(piece), x, 0), axis, "total") for x in totals]
    return block.finish(totals, softmax, "blend_finish")


class _Block:
    def __init__(self, region: Region, config: Config, growth: int = 0) -> None:
        """`growth` is 1 if later rows have more to do, and -1 if they have less."""
        self.region, self.group, self.config, self.emitter = region, region.group, config, Widening(region.emitter())
        self.builder = builder = self.emitter.builder
        self.softmax: Reduce | None = next((element.reduce for element in self.group.reductions), None)
        self.row_axis = builder.tile_axis(config.lanes[0])
        self.sweep_axis, self.column_axis = (builder.tile_axis(lanes, tier=1) for lanes in config.lanes[1:])
        count, rows, columns = map(region.extent, region.matrix)
        grid = (expr.ceildiv(rows, config.lanes[0]), config.pieces, expr.ceildiv(columns, config.lanes[2]))
        self.blocks = count * expr.product(grid)
        matrix, place = self._deal(count, expr.product(grid), matrices_at_once(region, config) if growth else 1)
        row, self.piece, column = expr.unflatten(place, grid)
        self.start = (grid[0] - 1 - row if growth > 0 else row) * config.lanes[0]
        self.index = (
            builder.variable("matrix", matrix, count),
            builder.variable("row", self.start + builder.lanes(self.row_axis), rows),
            builder.variable("col", column * config.lanes[2] + builder.lanes(self.column_axis), columns),
        )
        points = map(region.point_at, region.matrix, self.index)
        self.point = {axis: at for point in points for axis, at in point.items()}

    def _deal(self, count: Size, each: Size, at_once: int) -> Shape:
        """A block's matrix, and its place among `each`. Several matrices take turns, so long sweeps start early."""
        builder, block = self.builder, self.builder.block_id(self.blocks)
        if at_once == 1:
            return expr.unflatten(block, (count, each))
        first, turn = block // (each * at_once) * at_once, builder.index(block % (each * at_once), "turn")
        members = builder.apply("min", builder.index(count - first), builder.index(at_once), name="members")
        member, place = (builder.apply(op, turn, members, name="digit") for op in ("remainder", "quotient"))
        assert isinstance(member, Value)
        assert isinstance(place, Value)
        return builder.variable("matrix", first + builder.bind(member, at_once), count, ()), builder.bind(place, each)

    def exp(self, x: Operand, top: Operand) -> Operand:
        return scalar_op(
            self.builder, "fast_exp", (self.builder.apply("sub", x, top, name="shifted"),), top.dtype, "exp"
        )

    def finish(self, totals: Sequence[Operand], softmax: State, suffix: str) -> Kernel:
        self.emitter.holding = ()
        self.emitter.reduced = {x: (total,) for x, total in zip(self.group.products, totals, strict=True)}
        self.emitter.reduced |= dict.fromkeys(self.group.reductions, softmax)
        writes = self.region.writes((), [self.point])
        once_a_row = [write for write in writes if self.softmax in write[0].node.operands]
        self.emitter.write([write for write in writes if write not in once_a_row], self.builder.validity(*self.index))
        self.emitter.write(once_a_row, self.builder.validity(*self.index[:2]))
        return self.builder.finish(f"{self.region.name}_{suffix}", self.blocks, self.config.warps)


class _Sweep(_Block):
    def __init__(self, region: Region, config: Sweeping) -> None:
        assert region.group.sweep is not None
        self.is_capped = config.registers > 0
        self.axis, guards = region.group.sweep, vanishing_guards(region.group)
        signs = (expr.terms(guard).get((self.axis,), 0) for guard in guards)
        super().__init__(region, config, -min(filter(None, signs), default=0))
        self.support = Support(
            self.builder, self.axis, locate(guards, self.point), self.index[1], self.start, config.lanes[0]
        )
        self._depth_axes = {self.column_axis.size: self.column_axis}
        """So that a tile which is a factor of both kinds of product is loaded once."""

    def sweep(self) -> tuple[Sequence[Operand], State]:
        builder, products, lanes = self.builder, self.group.products, self.config.lanes[1]
        carried = [Value("total", x.node.dtype, (self.row_axis, self.column_axis)) for x in products]
        state: Sequence[Operand] = [Literal.of(0, total.dtype) for total in carried]
        if self.softmax:
            carried += monoids.accumulators(self.softmax, (self.row_axis,))
            state = [*state, *monoids.empty_state(self.softmax)]
        steps = expr.ceildiv(self.axis.extent, lanes * self.config.pieces)
        for stretch in self.support.stretches(lanes, self.piece * steps, steps):
            with builder.loop(stretch.count, state, carried, self.config.stages, most=steps) as (step, loop):
                loop.following = self._step(stretch, step, loop.carried)
            state = builder.results(loop)
        return state[: len(products)], tuple(state[len(products) :])

    def _step(self, stretch: Stretch, step: Size, state: Sequence[Operand]) -> State:
        builder, emitter, group = self.builder, self.emitter, self.group
        place = (stretch.first + step) * self.config.lanes[1] + builder.lanes(self.sweep_axis)
        position = builder.variable("k", place, self.axis.extent, () if stretch.is_whole else None)
        point = {**self.point, self.axis: position}
        emitter.holding = expr.open_conditions(locate(self.support.guards, {self.axis: position})) * stretch.is_whole
        emitter.reduced = {}
        emitter.reduced = {scores: (self._scores(scores, point),) for scores in group.scores}
        totals, softmax = list(state[: len(group.products)]), tuple(state[len(group.products) :])
        if softmax:
            top, total = softmax
            following, weights = self._weights(top, point, position)
            shrink = self.exp(top, following)
            added = builder.collapse("add", weights, self.sweep_axis, "sum")
            softmax = following, builder.apply("fma", total, shrink, added, name="sum")
            totals = [self._shrunk(x, convert(builder, shrink, x.dtype)) for x in totals]
        axes = self.row_axis, self.sweep_axis, self.column_axis
        for at, blend in enumerate(group.products):
            left, right = group.factors(blend)
            factors = (
                prepared(builder, blend.dot, emitter.value(left, point), 0 if self._is_weights(left) else position),
                prepared(builder, blend.dot, emitter.value(right, point), position),
            )
            total = builder.contract(*factors, totals[at], axes, blend.dot.precision)
            # Left running, it would hold its factor's registers while the next scores need theirs.
            totals[at] = awaited(builder, total) if self.is_capped else total
        return *totals, *softmax

    def _shrunk(self, total: Operand, factor: Operand) -> Operand:
        """A branch would hold up products that are still running."""
        elements = math.prod(axis.size for axis in total.axes) // self.config.threads
        if self.is_capped and total.dtype is F32 and elements > 1:
            assert isinstance(total, Value)
            return self.builder.call("shrink_rows", total, factor, elements, like=[total])[0]
        return self.builder.apply("mul", total, factor, name="total")

    def _is_weights(self, factor: Element) -> bool:
        """Whether it is just the softmax's exponentials, which are 0 wherever the scores were masked."""
        node = factor.node
        while isinstance(node, Map) and node.op == "cast":
            (node,) = node.operands
        return bool(self.softmax) and isinstance(node, Map) and node.op == "fast_exp"

    def _scores(self, scores: Element, point: Point) -> Operand:
        builder, depth = self.builder, self.group.scores[scores]
        is_transposed = self.axis in expr.indices(scores.at[-2])
        first, last = (self.sweep_axis, self.row_axis) if is_transposed else (self.row_axis, self.sweep_axis)
        total: Operand = Literal.of(0, scores.node.dtype)
        start = 0
        for lanes in depth_tiles(scores.dot):
            axis = self._depth_axes.setdefault(lanes, builder.tile_axis(lanes))
            position = builder.variable("d", start + builder.lanes(axis), depth.extent)
            tiles = (self.emitter.value(x, {**point, depth: position}) for x in self.group.factors(scores))
            left, right = (prepared(builder, scores.dot, tile, position) for tile in tiles)
            total = builder.contract(left, right, total, (first, axis, last), scores.dot.precision)
            start += lanes
        return total

    def _weights(self, top: Operand, point: Point, position: Size) -> tuple[Operand, Operand]:
        """The greatest score so far, and this step's exponentials relative to it."""
        builder, (reduction,), tile = self.builder, self.group.reductions, (self.row_axis, self.sweep_axis)
        scores, gain = self._unscaled(self.group.reduced_element(reduction), point)
        x = builder.spread(builder.select(builder.valid(position), self.emitter.value(scores, point), -math.inf), tile)
        peak = builder.collapse("max", x, self.sweep_axis, "top")
        if gain == 1:
            top = builder.apply("max", top, peak, name="top")
            weights = self.exp(x, top)
        else:
            scale = Literal.of(gain, F32)
            top = builder.apply("max", top, builder.apply("mul", peak, scale, name="top"), name="top")
            weights = builder.apply("scaled_exp", x, scale, peak, top, name="exp")
        parts = parts_of(self.group.factors(self.group.products[0])[0], self.emitter.buffers)
        self.emitter.reduced[next(x for x in parts if isinstance(x.node, Map) and x.node.op == "fast_exp")] = (weights,)
        return top, weights

    def _unscaled(self, scores: Element, point: Point) -> tuple[Element, float]:
        """Less a last, positive factor, which the exponential can apply at no cost."""
        node, index = scores
        while isinstance(node, View) and node not in self.emitter.buffers:
            if any(guard not in self.emitter.holding for guard in guards_at(node, locate(index, point))):
                return scores, 1
            node, index = node.operands[0], operand_index(node, node.operands[0], index)
        is_rough = self.group.products[0].node.operands[0].dtype.bits == 16 and node.dtype is F32
        match None if node in self.emitter.buffers or not is_rough else node:
            case Map(op="mul" | "div" as op, operands=(raw, Const(value=value))) if 1e-9 < value < 1e9:
                if (gain := value if op == "mul" else 1 / value) < math.log(2):  # or it could overflow in base 2
                    return Element(raw, operand_index(node, raw, index)), gain
        return scores, 1
