"""The contraction schedule: a block takes a tile of the result, and loops over the depth on tensor cores.

Products of one depth share the loop, and so their common factors. Those that are only added up take turns at one
total. With too few tiles to fill the GPU the depth is cut into pieces, whose partial results a further kernel adds up
in order. A factor that every tile would have to round or to transpose may be packed by a kernel ahead.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from dnnc.ir import expr
from dnnc.ir.expr import Size
from dnnc.ir.groups import Element
from dnnc.lowering.kernel import Axis, Kernel, Literal, Operand, Value, in_order
from dnnc.lowering.products import awaited, is_loaded, prepared
from dnnc.lowering.region import Region
from dnnc.lowering.schedules.config import Config
from dnnc.lowering.schedules.factors import Side, are_one_sum, factor_tile, slides
from dnnc.lowering.schedules.tiling import Tiling, configs
from dnnc.lowering.target import Buffer, next_power_of_two

__all__ = ["build", "configs"]

_NEIGHBOURING_COLUMNS = 8
_PACKED_TILE = 2048
_FINISHED_TILE = 512
_MOST_UNROLLED_PIECES = 16
_SLOW_TO_UNROLL = range(5, 64)

_Packed: TypeAlias = Mapping[tuple[Element, int], Buffer]
"""By factor and side."""


def build(region: Region, config: Config) -> list[Kernel]:
    assert isinstance(config, Tiling)
    kernels, packed = [], {}
    for product, side in itertools.product(region.group.products, config.packed):
        if (key := (region.group.factors(product)[side], side)) not in packed:
            packed[key], kernel = _pack(region, config, product, side)
            kernels.append(kernel)
    block = _Block(region, config)
    if config.reads_early:
        block.read_post_operands()
    totals = block.multiply(packed)
    if config.pieces == 1:
        return [*kernels, block.finish(totals, "contraction")]
    partials, kernel = block.store_partials(totals)
    return [*kernels, kernel, _add_up(region, config, partials)]


def _steps(config: Tiling, depth: Size) -> Size:
    """Of each piece."""
    return expr.ceildiv(depth, config.lanes[1] * config.run * config.pieces)


def _pack(region: Region, config: Tiling, product: Element, side: int) -> tuple[Buffer, Kernel]:
    """Writes a factor as tensor cores take it: computed, rounded, padded with zeros, and one step after another."""
    emitter, group, width = region.emitter(), region.group, config.lanes[1]
    builder, factor, depth = emitter.builder, group.factors(product)[side], product.node.operands[0].shape[-1]
    stack, band = region.matrix[0], region.matrix[1 + side]
    count = region.extent(stack) if expr.indices(*factor.at).intersection(group.matrix[0]) else 1
    steps = _steps(config, depth) * config.run * config.pieces
    extent, height = region.extent(band), _PACKED_TILE // width
    grid = (count, steps, expr.ceildiv(extent, height))
    matrix, step, tile = expr.unflatten(builder.block_id(expr.product(grid)), grid)
    matrix, step = builder.variable("matrix", matrix, count), builder.variable("step", step, steps, ())
    line = builder.variable("line", tile * height + builder.lanes(builder.tile_axis(height)), extent)
    lane = builder.lanes(builder.tile_axis(width))
    position = builder.variable("k", step * width + lane, depth)
    point = {**region.point_at(stack, matrix), **region.point_at(band, line), group.depths[depth]: position}
    value = prepared(builder, product.dot, emitter.value(factor, point), position)
    buffer = Buffer.dense("packed", factor.node.dtype, (count, steps, extent, width))
    builder.store(builder.address(buffer, (matrix, step, line, lane)), value)
    return buffer, builder.finish(f"{region.name}_contraction_pack", expr.product(grid), 4)


def _add_up(region: Region, config: Tiling, partials: Mapping[Element, Buffer]) -> Kernel:
    """Many pieces are a further axis of the tile."""
    together = next_power_of_two(config.pieces) if config.pieces > _MOST_UNROLLED_PIECES else 1
    is_transposed = _is_written_transposed(region)
    along = min(config.lanes[0 if is_transposed else 2], 128 if together == 1 else 16)
    across = max(_FINISHED_TILE // along if together == 1 else 4 * _FINISHED_TILE // along // together, 1)
    lanes = (along, 1, across) if is_transposed else (across, 1, along)
    block = _Block(region, Tiling("contraction", 4, lanes, is_transposed=is_transposed))
    builder, totals = block.builder, {}
    axis = builder.axis(together, tier=-1)
    pieces = [builder.variable("piece", builder.lanes(axis), config.pieces)] if axis else range(config.pieces)
    for product, buffer in partials.items():
        total, *others = (builder.load(builder.address(buffer, (n, *block.index))) for n in pieces)
        for other in others:
            total = builder.apply("add", total, other, name="total")
        if axis:
            total = builder.collapse("add", builder.select(builder.valid(pieces[0]), total, 0), axis, "total")
        totals[product] = total
    return block.finish(totals, "contraction_finish")


class _Block:
    def __init__(self, region: Region, config: Tiling) -> None:
        self.region, self.config, self.emitter = region, config, region.emitter()
        self.builder = builder = self.emitter.builder
        axes = {dim: builder.tile_axis(config.lanes[dim]) for dim in ((2, 1, 0) if config.is_transposed else (0, 1, 2))}
        self.axes: tuple[Axis, Axis, Axis] = axes[0], axes[1], axes[2]
        count, rows, columns = (region.extent(band) for band in region.matrix)
        down, across = expr.ceildiv(rows, config.lanes[0]), expr.ceildiv(columns, config.lanes[2])
        together = _strip_width(region, across)
        grid = (config.pieces, count, across // together, down, together)
        self.blocks = expr.product(grid)
        self.piece, matrix, strip, row, column = expr.unflatten(builder.block_id(self.blocks), grid)
        self.starts = row * config.lanes[0], (strip * together + column) * config.lanes[2]
        self.index = (
            builder.variable("matrix", matrix, count),
            builder.variable("row", self.starts[0] + builder.lanes(axes[0]), rows),
            builder.variable("col", self.starts[1] + builder.lanes(axes[2]), columns),
        )
        points = (region.point_at(band, at) for band, at in zip(region.matrix, self.index, strict=True))
        self.point = {axis: at for point in points for axis, at in point.items()}

    def read_post_operands(self) -> None:
        for read in self.region.group.reads:
            if expr.indices(*read.at) == set(self.region.group.axes) and not self.region.group.copies:
                self.emitter.value(read, self.point)

    def multiply(self, packed: _Packed) -> dict[Element, Operand]:
        group = self.region.group
        totals: dict[Element, Operand] = {x: Literal.of(0, x.node.dtype) for x in group.products}
        if are_one_sum(group):
            total = totals[group.products[0]]
            for product in group.products:
                (total,) = self._loop({product: total}, product.node.operands[0].shape[-1], packed)
            return {group.products[0]: total}
        for depth in group.depths:
            starts = {x: total for x, total in totals.items() if x.node.operands[0].shape[-1] == depth}
            totals |= zip(starts, self._loop(starts, depth, packed), strict=True)
        return totals

    def store_partials(self, totals: Mapping[Element, Operand]) -> tuple[dict[Element, Buffer], Kernel]:
        builder, shape = self.builder, (self.config.pieces, *map(self.region.extent, self.region.matrix))
        order = (0, 1, 3, 2) if _is_written_transposed(self.region) else None
        partials = {product: Buffer.dense("partial", product.node.dtype, shape, order) for product in totals}
        for product, total in totals.items():
            address = builder.address(partials[product], (self.piece, *self.index), builder.validity(*self.index))
            builder.store(address, total)
        return partials, builder.finish(f"{self.region.name}_contraction_partial", self.blocks, self.config.warps)

    def finish(self, totals: Mapping[Element, Operand], suffix: str) -> Kernel:
        """A product with no total is part of another's."""
        products = self.region.group.products
        self.emitter.reduced = {x: (totals.get(x, Literal.of(0, x.node.dtype)),) for x in products}
        copies = self.region.group.copies
        offsets = itertools.product(*(range(int(axis.extent)) for axis in copies))
        points = [self.point | dict(zip(copies, offset, strict=True)) for offset in offsets]
        self.emitter.write(self.region.writes((), points), self.builder.validity(*self.index))
        return self.builder.finish(f"{self.region.name}_{suffix}", self.blocks, self.config.warps)

    def _loop(self, products: Mapping[Element, Operand], depth: Size, packed: _Packed) -> Sequence[Operand]:
        """Adds to what each product starts with."""
        builder, config, steps = self.builder, self.config, _steps(self.config, depth)
        carried = [Value("total", product.node.dtype, in_order(self.axes[::2])) for product in products]
        is_rolled = isinstance(steps, int) and steps in _SLOW_TO_UNROLL
        with builder.loop(steps, list(products.values()), carried, config.stages, is_rolled) as (counter, loop):
            first = (self.piece * steps + counter) * config.run
            for product, total in zip(products, loop.carried, strict=True):
                following: Operand = total
                for n in range(config.run):
                    following = self._multiply_add(product, first + n, following, packed)
                loop.following += (following,)
        return builder.results(loop)

    def _multiply_add(self, product: Element, step: Size, total: Operand, packed: _Packed) -> Operand:
        builder = self.builder
        left, right = (self._factor(product, side, step, packed) for side in (0, 1))
        total = builder.contract(left, right, total, self.axes, product.dot.precision)
        return total if is_loaded(builder, right if self.config.is_transposed else left) else awaited(builder, total)

    def _factor(self, product: Element, side: int, step: Size, packed: _Packed) -> Operand:
        builder, group, lane = self.builder, self.region.group, self.builder.lanes(self.axes[1])
        factor, depth = group.factors(product)[side], product.node.operands[0].shape[-1]
        if buffer := packed.get((factor, side)):
            matrix = 0 if buffer.shape[0] == 1 else self.index[0]
            step = builder.variable("step", step, buffer.shape[1], ())
            return builder.load(builder.address(buffer, (matrix, step, self.index[1 + side], lane)))
        start = step * self.config.lanes[1]
        count = expr.exact_quotient(depth, self.config.lanes[1])
        if count and slides(factor, self.emitter.buffers, group.depths[depth]):
            # Spelt out, a step's tap is seen to be the same for all of its lanes.
            position = (start := builder.variable("step", step, count) * self.config.lanes[1]) + lane
        else:
            position = builder.variable("k", start + lane, depth)
        point = {**self.point, group.depths[depth]: position}
        line = Side(self.index[1 + side], self.starts[side], self.axes[2 * side])
        value = factor_tile(self.emitter, factor, point, line, Side(position, start, self.axes[1]))
        return prepared(builder, product.dot, value, position)


def _is_written_transposed(region: Region) -> bool:
    """As the gradient of a layer's weights is. Partial results then lie so too."""
    return region.fastest(next(access for access in region.accesses if access.is_write)) in region.matrix[1]


def _strip_width(region: Region, across: Size) -> Size:
    """Blocks that run together take a few columns of many rows, and so find both factors in the L2 cache."""
    if region.buckets.most(across) <= 2 * _NEIGHBOURING_COLUMNS:
        return across
    return max(n for n in range(1, _NEIGHBOURING_COLUMNS + 1) if expr.content(across) % n == 0)
