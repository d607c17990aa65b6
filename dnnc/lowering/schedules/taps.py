"""The taps schedule: a long sum for each tap of a sliding window, as a depthwise convolution's weight gradient is.

A lane has an accumulator for every tap, and takes a patch of neighbours each step, so the taps share their loads.
Blocks leave the sums of their pieces to a second kernel, which adds them in a fixed order.
"""

from __future__ import annotations

import itertools
import math

from dnnc.ir import expr
from dnnc.ir.expr import Index, Size
from dnnc.ir.groups import Element
from dnnc.lowering import monoids
from dnnc.lowering.emitter import MOST_UNROLLED_WINDOW
from dnnc.lowering.kernel import Kernel, in_order
from dnnc.lowering.monoids import Partial, State
from dnnc.lowering.region import Band, Region, memory_order
from dnnc.lowering.schedules import cost, stencil
from dnnc.lowering.schedules.config import Config, Estimates
from dnnc.lowering.schedules.cover import Cover
from dnnc.lowering.schedules.walk import Walk
from dnnc.lowering.target import Buffer, next_power_of_two

_FINISHING_ROWS = 8
_FINISHING_PIECES = 512


def applies(region: Region) -> bool:
    """Whether it is one float sum, and some short kept axes shift a read along the summed ones."""
    group = region.group
    if len(group.reductions) != 1 or group.lookups or any(map(group.space_of, group.writes)):
        return False
    node, taps = group.reductions[0].reduce, _taps(region)
    is_short = isinstance(count := region.extent(taps), int) and 1 < count <= MOST_UNROLLED_WINDOW
    return node.monoid == "add" and node.dtype.is_float and is_short


def configs(region: Region) -> Estimates:
    sums = _Sums(region)
    indices = [i for read in region.group.reads for i in read.at]
    moving = [a for a in sums.summed if any(a in expr.indices(i) and expr.indices(i) & set(sums.taps) for i in indices)]
    fastest, taps, channels = sums.order[-1], region.most(sums.taps), region.most(sums.channels)
    is_column = fastest in sums.channels
    widest = math.gcd(expr.content(fastest.extent), 16 // region.leader.buffer.dtype.itemsize) if is_column else 1
    for runs in stencil.patches(moving, fastest, indices, region):
        outputs = math.prod(runs.values())
        every = runs | {a: int(a.extent) for a in sums.taps}
        loads = sum(math.prod(stencil.touched(read.at, every)) for read in region.group.reads)
        for vector, warps, resident, across in itertools.product({widest, max(widest // 2, 1), max(widest // 4, 1)}, (2, 4, 8), (8, 12, 16, 32, 64, 128), (8, 16, 32) if is_column else (1,)):
            if outputs == 1 or (taps * vector <= 104 and loads * vector <= 300 and outputs * taps <= 800):
                lanes = (across * vector, 32 * warps // across)
                pieces = max(132 * resident // warps * lanes[0] // channels, 1)
                pieces = min(pieces, math.ceil(region.most(sums.summed) / outputs / lanes[1]))
                config = Config("taps", warps, lanes, tuple(runs.get(a, 1) for a in sums.summed), pieces)
                yield config, loads / outputs * (1 + 1 / vector) + (loads / 2 + taps) * vector / 30 + abs(resident - 32) / 20 + abs(warps - 4) / 10


def build(region: Region, config: Config) -> list[Kernel]:
    sums = _Sums(region)
    shape = (region.extent(sums.taps), config.pieces * region.extent(sums.channels))
    partials = Buffer.dense("partial", sums.element.node.dtype, shape)
    return [sums.measure(config, partials), sums.finish(config.pieces, partials)]


def _taps(region: Region) -> Band:
    group = region.group
    dims = (expr.indices(i) for read in group.reads for i in read.at)
    shifting = {axis for axes in dims if axes.intersection(group.space_of(group.reductions[0])) for axis in axes}
    return tuple(axis for axis in group.kept if axis in shifting)


class _Sums:
    """In the group's own axes. The region merges summed ones, which only the padding tells apart."""

    def __init__(self, region: Region) -> None:
        self.region, self.taps, (self.element,) = region, _taps(region), region.group.reductions
        group = region.group
        offset = region.leader.buffer.offset(group.reads[region.accesses.index(region.leader)].at)
        space = group.space_of(self.element)
        self.order = memory_order(offset, [a for a in (*group.kept, *space) if a not in self.taps], region.buckets)
        self.summed = tuple(axis for axis in self.order if axis in space)
        self.channels = tuple(axis for axis in self.order if axis not in space)

    def measure(self, config: Config, partials: Buffer) -> Kernel:
        """Lanes run over the pieces' channels as one band, so no count of channels leaves any idle."""
        region, emitter, node = self.region, stencil.Widening(self.region), self.element.reduce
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
        for tap, running in zip(taps, builder.results(loop), strict=True):
            (total,) = monoids.combine(builder, node, [Partial((running,), None, down)])
            builder.store(builder.address(partials, (tap, column)), total)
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
