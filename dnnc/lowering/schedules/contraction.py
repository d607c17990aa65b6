"""The contraction schedule: a block takes a tile of the result, and loops over the depth on tensor cores.

Products of one depth share the loop, and so their common factors. With too few tiles to fill the GPU the depth is
cut into pieces, whose partial results a second kernel adds up in order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from dnnc.ir import expr
from dnnc.ir.expr import Size
from dnnc.ir.graph import Dot, without_views
from dnnc.ir.groups import Element
from dnnc.lowering.kernel import Axis, Kernel, Literal, Operand, Value, in_order
from dnnc.lowering.products import (
    LEAST_TILE,
    LOADED_BYTES_PER_US,
    flops_per_microsecond,
    is_computed_transposed,
    is_plain,
    least_depth,
    multiply_add,
)
from dnnc.lowering.region import Region
from dnnc.lowering.schedules.config import Config, Estimates, powers_of_two
from dnnc.lowering.schedules.cost import BYTES_PER_US
from dnnc.lowering.target import Buffer, next_power_of_two

_NEIGHBOURING_COLUMNS = 8
_SHORTEST_PIECE = 256
_REGISTERS = 1 << 16


def configs(region: Region) -> Estimates:
    dots = [element.dot for element in region.group.products]
    _, rows, columns = (region.most(band) for band in region.matrix)
    depth = max(region.buckets.most(dot.operands[0].shape[-1]) for dot in dots)
    itemsize = max(dot.operands[0].dtype.itemsize for dot in dots)
    least = max(map(least_depth, dots))
    heights, widths = (
        powers_of_two(LEAST_TILE, min(max(next_power_of_two(n), LEAST_TILE), 256)) for n in (rows, columns)
    )
    depths = powers_of_two(max(least, 64 // itemsize), max(min(next_power_of_two(depth), 256 // itemsize), least))
    most_accumulated = 32 if any(map(is_plain, dots)) else 128
    for lanes, warps, stages in itertools.product(itertools.product(heights, depths, widths), (4, 8), (3, 4, 2)):
        accumulated = lanes[0] * lanes[2] * len(dots) / (32 * warps)
        is_smallest = (lanes, warps, stages) == ((heights[0], depths[0], widths[0]), 4, 2)
        fits = accumulated <= most_accumulated and _shared_bytes(region, lanes, stages) <= region.target.shared_bytes
        if is_smallest or (fits and (warps == 4 or accumulated >= 16)):
            for pieces in powers_of_two(1, max(min(depth // _SHORTEST_PIECE, 64), 1)):
                config = Config("contraction", warps, lanes, pieces=pieces, stages=stages)
                if pieces == 1 or _tiles(region, lanes) * pieces <= 4 * region.target.multiprocessors:
                    yield config, _estimate(region, config, dots, depth)


def build(region: Region, config: Config) -> list[Kernel]:
    block = _Block(region, config)
    totals = block.multiply()
    if config.pieces == 1:
        return [block.finish(totals, "contraction")]
    shape = (config.pieces, *(region.extent(band) for band in region.matrix))
    partials = {element: Buffer.dense("partial", element.node.dtype, shape) for element in totals}
    for element, total in totals.items():
        address = block.builder.address(
            partials[element], (block.piece, *block.index), block.builder.validity(*block.index)
        )
        block.builder.store(address, total)

    last = _Block(region, Config("contraction", 4, (LEAST_TILE, LEAST_TILE, min(config.lanes[2], 32))))
    builder = last.builder
    for element, buffer in partials.items():
        total, *others = (builder.load(builder.address(buffer, (piece, *last.index))) for piece in range(config.pieces))
        for other in others:
            total = builder.apply("add", total, other, name="total")
        totals[element] = total
    first = block.builder.finish(f"{region.name}_contraction_partial", block.blocks, config.warps)
    return [first, last.finish(totals, "contraction_finish")]


class _Block:
    def __init__(self, region: Region, config: Config) -> None:
        self.region, self.config, self.emitter = region, config, region.emitter()
        self.builder = builder = self.emitter.builder
        order = (2, 1, 0) if is_computed_transposed(config.lanes[0], config.lanes[2]) else (0, 1, 2)
        axes = {dim: builder.tile_axis(config.lanes[dim]) for dim in order}
        self.axes: tuple[Axis, Axis, Axis] = axes[0], axes[1], axes[2]
        count, rows, columns = (region.extent(band) for band in region.matrix)
        down, across = expr.ceildiv(rows, config.lanes[0]), expr.ceildiv(columns, config.lanes[2])
        # Blocks that run together take a few columns of many rows, and so find both factors in the L2 cache.
        together = max(n for n in range(1, _NEIGHBOURING_COLUMNS + 1) if expr.content(across) % n == 0)
        grid = (config.pieces, count, across // together, down, together)
        self.blocks = expr.product(grid)
        self.piece, matrix, strip, row, column = expr.unflatten(builder.block_id(self.blocks), grid)
        self.index = (
            builder.variable("matrix", matrix, count),
            builder.variable("row", row * config.lanes[0] + builder.lanes(axes[0]), rows),
            builder.variable("col", (strip * together + column) * config.lanes[2] + builder.lanes(axes[2]), columns),
        )
        points = (region.point_at(band, at) for band, at in zip(region.matrix, self.index, strict=True))
        self.point = {axis: at for point in points for axis, at in point.items()}

    def multiply(self) -> dict[Element, Operand]:
        totals: dict[Element, Operand] = {}
        for depth in self.region.group.depths:
            elements = [
                element for element in self.region.group.products if element.node.operands[0].shape[-1] == depth
            ]
            totals |= zip(elements, self._loop(elements, depth), strict=True)
        return totals

    def finish(self, totals: dict[Element, Operand], suffix: str) -> Kernel:
        self.emitter.reduced = {element: (total,) for element, total in totals.items()}
        self.emitter.write(self.region.writes((), [self.point]), self.builder.validity(*self.index))
        return self.builder.finish(f"{self.region.name}_{suffix}", self.blocks, self.config.warps)

    def _loop(self, elements: Sequence[Element], depth: Size) -> Sequence[Operand]:
        builder, config, group = self.builder, self.config, self.region.group
        steps = expr.ceildiv(depth, config.lanes[1] * config.pieces)
        axes = in_order(self.axes[::2])
        carried = [Value("total", element.node.dtype, axes) for element in elements]
        with builder.loop(steps, [Literal.of(0, total.dtype) for total in carried], carried, config.stages) as (
            step,
            loop,
        ):
            start = (self.piece * steps + step) * config.lanes[1]
            position = builder.variable("k", start + builder.lanes(self.axes[1]), depth)
            point = {**self.point, group.depths[depth]: position}
            for element, total in zip(elements, loop.carried, strict=True):
                left, right = (self.emitter.value(factor, point) for factor in group.factors(element))
                loop.following += (multiply_add(builder, element.dot, (left, right), total, position, self.axes),)
        return builder.results(loop)


def _tiles(region: Region, lanes: Sequence[int]) -> int:
    count, rows, columns = (region.most(band) for band in region.matrix)
    return count * math.ceil(rows / lanes[0]) * math.ceil(columns / lanes[2])


def _step_bytes(region: Region, lanes: Sequence[int]) -> int:
    """What a block loads in one step."""
    depths, (_, rows, columns), total = set(region.group.depths.values()), region.matrix, 0
    for access in region.accesses:
        if depths & (axes := expr.indices(access.offset)):
            tile = (lanes[0] if axes & set(rows) else 1) * (lanes[2] if axes & set(columns) else 1)
            total += tile * lanes[1] * access.buffer.dtype.itemsize
    return total


def _shared_bytes(region: Region, lanes: Sequence[int], stages: int) -> int:
    """An upper estimate: every load is buffered for each stage, and a computed factor once more."""
    factors = {
        f: side for e in region.group.products for f, side in zip(region.group.factors(e), lanes[::2], strict=True)
    }
    whole = {factor: side * lanes[1] * factor.node.dtype.itemsize for factor, side in factors.items()}
    computed = sum(size for factor, size in whole.items() if not _is_loaded(region, factor))
    is_rounded = any(element.dot.precision == "tf32" for element in region.group.products)
    return max(_step_bytes(region, lanes), sum(whole.values())) * stages + (
        sum(whole.values()) if is_rounded else computed
    )


def _is_loaded(region: Region, factor: Element) -> bool:
    return without_views(factor.node) in region.buffers


def _estimate(region: Region, config: Config, dots: Sequence[Dot], depth: int) -> float:
    (height, step, width), multiprocessors = config.lanes, region.target.multiprocessors
    rate = min(map(flops_per_microsecond, dots))
    registers = height * width * len(dots) + 64 * config.threads
    shared = max(_shared_bytes(region, config.lanes, config.stages), 1)
    resident = max(min(region.target.shared_bytes // shared, _REGISTERS // registers, 4), 1)
    blocks, steps = _tiles(region, config.lanes) * config.pieces, math.ceil(depth / step / config.pieces)
    multiplying, loading = (
        2 * height * step * width * len(dots) / rate,
        _step_bytes(region, config.lanes) / LOADED_BYTES_PER_US,
    )
    waiting = 1 / (config.stages - 1) / min(resident, math.ceil(blocks / multiprocessors))
    epilogue = (1 + height * width * (region.ops + 8) / 2e5) / min(resident, 2)
    busy = math.ceil(blocks / multiprocessors) * (
        steps * (max(multiplying, loading, waiting) + 0.1 * loading + 0.02) + epilogue
    )
    if config.stages == 2 and not any(map(is_plain, dots)):
        busy *= 1.4  # tensor cores then wait for each step's loads
    partials = 0 if config.pieces == 1 else 3 + 8 * blocks * height * width * len(dots) / BYTES_PER_US
    return max(busy, sum(access.bytes for access in region.accesses) / BYTES_PER_US + 0.1 * busy) + partials
