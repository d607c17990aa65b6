"""The taps schedule: a long sum for each tap of a sliding window, as a depthwise convolution's weight gradient is.

A lane has an accumulator for every tap, and takes a patch of neighbours each step, so the taps share their loads.
Blocks leave the sums of their pieces to a second kernel, which adds them in a fixed order.
"""

from __future__ import annotations

import itertools

from dnnc.ir import expr
from dnnc.ir.expr import Index, Size
from dnnc.ir.groups import Element
from dnnc.lowering import monoids
from dnnc.lowering.kernel import Kernel, Value, in_order
from dnnc.lowering.monoids import Partial, State
from dnnc.lowering.region import Region
from dnnc.lowering.schedules.config import Config
from dnnc.lowering.schedules.cover import Cover
from dnnc.lowering.schedules.taps_cost import Sums, applies, configs
from dnnc.lowering.schedules.walk import Walk
from dnnc.lowering.target import Buffer, next_power_of_two
from dnnc.lowering.widening import Widening

__all__ = ["applies", "build", "configs"]

_SUMMED_AT_ONCE = 8
_FINISHING_ROWS = 8
_FINISHING_PIECES = 512


def build(region: Region, config: Config) -> list[Kernel]:
    sums = _Nest(region)
    shape = (region.extent(sums.taps), config.pieces * region.extent(sums.channels))
    partials = Buffer.dense("partial", sums.element.node.dtype, shape)
    return [sums.measure(config, partials), sums.finish(config.pieces, partials)]


class _Nest(Sums):
    def measure(self, config: Config, partials: Buffer) -> Kernel:
        """Lanes run over the pieces' channels as one band, so no count of channels leaves any idle."""
        region, emitter, node = self.region, Widening(self.region.emitter()), self.element.reduce
        builder, (width, height) = emitter.builder, config.lanes
        down, across = builder.axis(height), builder.axis(width)
        blocks, channels = expr.ceildiv(partials.shape[1], width), region.extent(self.channels)
        column = builder.variable("column", builder.block_id(blocks) * width + builder.lanes(across), partials.shape[1])
        piece, channel = expr.unflatten(column, (config.pieces, channels))
        counts = [expr.ceildiv(axis.extent, run) for axis, run in zip(self.summed, config.unroll, strict=True)]
        patches, taps = expr.product(counts), range(int(partials.shape[0]))
        fixed = [region.positions(self.channels, channel) | region.positions(self.taps, tap) for tap in taps]
        carried = [x for _ in taps for x in monoids.accumulators(node, in_order(filter(None, (down, across))))]
        steps, reduced = expr.ceildiv(patches, config.pieces * height), region.group.reduced_index(node)
        with builder.loop(steps, monoids.empty_state(node) * len(taps), carried, is_rolled=True) as (step, loop):
            patch = builder.variable("patch", (step * config.pieces + piece) * height + builder.lanes(down), patches)
            starts = expr.unflatten(patch, counts)
            totals: list[State] = [(total,) for total in loop.carried]
            for offsets in itertools.product(*map(range, config.unroll)):
                index = [start * run + at for start, run, at in zip(starts, config.unroll, offsets, strict=True)]
                inside = builder.validity(patch) + expr.range_conditions(index, [x.extent for x in self.summed])
                here: dict[Index, Size] = dict(zip(self.summed, index, strict=True))
                totals = [
                    emitter.add_term(total, self.element, reduced, here | point, inside)
                    for total, point in zip(totals, fixed, strict=True)
                ]
            loop.following = sum(totals, ())
        sums, start = builder.results(loop), 0
        while start < len(taps):
            # A sum across warps costs several barriers, however many tiles it is of.
            count = min(next_power_of_two(len(taps) - start + 1) // 2, _SUMMED_AT_ONCE)
            stacked, tile = builder.axis(count), sums[start]
            if stacked:
                like = Value("taps", tile.dtype, (*tile.axes, stacked))
                (tile,) = builder.call("stack", sums[start : start + count], like=[like])
            (total,) = monoids.combine(builder, node, [Partial((tile,), None, down)])
            builder.store(builder.address(partials, (start + builder.lanes(stacked), column)), total)
            start += count
        return builder.finish(f"{region.name}_taps_partial", blocks, config.warps)

    def finish(self, pieces: int, partials: Buffer) -> Kernel:
        region, emitter, band = self.region, self.region.emitter(), self.taps + self.channels
        builder, channels = emitter.builder, region.extent(self.channels)
        cover = Cover(min(next_power_of_two(pieces), _FINISHING_PIECES), pieces)
        walk = Walk(builder, cover, builder.axis(cover.lanes))
        rows = Cover(max(_FINISHING_ROWS, 128 // cover.lanes), region.extent(band))
        row = rows.position(builder, "row", builder.block_id(rows.tiles), builder.axis(rows.lanes))

        def load(_: Element, piece: Size) -> State:
            return (builder.load(builder.address(partials, (row // channels, piece * channels + row % channels))),)

        emitter.reduced |= walk.accumulate([self.element], builder.axes(row), load)
        emitter.write(region.writes((), [region.positions(band, row)]), builder.validity(row))
        return builder.finish(f"{region.name}_taps_finish", rows.tiles, 4)
