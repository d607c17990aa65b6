"""The row schedule's form for short rows that are not whole vectors.

A block loads, computes and stores its rows as one flat stretch, so every access is a full vector. Only what is
reduced is gathered, through shared memory, into a tile with rows along the threads, and the results are gathered back.
"""

from __future__ import annotations

from collections.abc import Callable

from dnnc.ir import expr
from dnnc.ir.expr import Size
from dnnc.ir.graph import dependents
from dnnc.ir.groups import Element
from dnnc.lowering import monoids
from dnnc.lowering.emitter import Emitter, Steps
from dnnc.lowering.kernel import Kernel, Operand
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import reduction
from dnnc.lowering.schedules.config import Config
from dnnc.lowering.schedules.tail import with_tail

_LONGEST_ROW = 512


def applies(region: Region) -> bool:
    """Whether the large accesses all run through short rows that follow each other in memory."""
    if len(region.spaces) != 1 or not region.group.reductions or not region.kept:
        return False
    (band,) = region.spaces.values()
    if len(band) != 1 or not isinstance(length := band[0].extent, int) or length > _LONGEST_ROW:
        return False
    flat = expr.flatten([expr.of(axis) for axis in region.kept + band], [axis.extent for axis in region.kept + band])
    return all(a.offset == flat and a.buffer.aligned for a in region.major if band[0] in expr.indices(a.offset))


def build(region: Region, config: Config) -> list[Kernel]:
    (space, band), (rows, columns) = *region.spaces.items(), config.lanes
    by_row, count, length = region.emitter(), region.extent(region.kept), int(region.extent(band))
    builder, blocks = by_row.builder, expr.ceildiv(count, rows)
    flat_axis, column_axis, row_axis = builder.axis(rows * columns), builder.axis(columns), builder.axis(rows)
    assert flat_axis is not None
    assert row_axis is not None
    local, column = builder.lanes(flat_axis), builder.variable("col", builder.lanes(column_axis), length)

    def compute(block: Size, is_whole: bool) -> None:
        row = builder.variable("row", block * rows + builder.lanes(row_axis), count)
        start = block * rows * length
        limits = [rows * length - 1 - local] + [count * length - 1 - start - local] * (not is_whole)
        at = builder.variable("i", start + local, count * length, expr.open_conditions(limits))
        row_point, flat_point = region.point_at(region.kept, row), region.point_at(region.kept + band, at)

        def spread(element: Element) -> Operand:
            return builder.gather(by_row.value(element, row_point), row_axis, local // length % rows)

        flat = _Flat(region, by_row, spread)
        for element in (element for stage in reduction.stages(region) for element in stage):
            values = flat.value(region.group.reduced_element(element), flat_point)
            tile = builder.gather(values, flat_axis, builder.lanes(row_axis) * length + column)
            partial = monoids.Partial(
                monoids.lift(builder, element.reduce, tile, column), builder.valid(column), column_axis
            )
            by_row.reduced[element] = monoids.combine(builder, element.reduce, [partial])
        flat.write(region.writes(space, [flat_point]), builder.validity(at))
        by_row.write(region.writes((), [row_point]), builder.validity(row))

    with_tail(builder, count * length, rows * length, compute)
    return [builder.finish(f"{region.name}_row_staged", blocks, config.warps)]


class _Flat(Emitter):
    """What follows from a reduction and is the same along a row is computed once a row, and spread."""

    def __init__(self, region: Region, by_row: Emitter, spread: Callable[[Element], Operand]) -> None:
        super().__init__(by_row.builder, by_row.buffers)
        self.kept, self.spread = set(region.group.kept), spread
        self.derived = dependents(region.group.nodes(), (element.node for element in region.group.reductions))

    def _steps(self, element: Element, here: expr.Shape) -> Steps:
        if element.node in self.derived and expr.indices(*element.at) <= self.kept:
            return (self.spread(element),)
        return (yield from super()._steps(element, here))
