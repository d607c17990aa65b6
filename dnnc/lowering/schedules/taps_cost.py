"""Where the taps schedule applies, its legal configs, and their times. Constants are fitted on an H100."""

from __future__ import annotations

import itertools
import math

from dnnc.ir import expr
from dnnc.lowering.emitter import MOST_UNROLLED_WINDOW
from dnnc.lowering.region import Band, Region, memory_order
from dnnc.lowering.schedules import stencil
from dnnc.lowering.schedules.config import Config, Estimates
from dnnc.lowering.schedules.stencil import Runs, Stencil, Traffic

_MOST_COMPILE_SECONDS = 2.5
_LAUNCHES_US = 6
_STEP_INSTRUCTIONS = 40
_SUMMING_INSTRUCTIONS = 80
_LATENCY_US = 1.5
_LOAD_US = 0.06
_STALL_US = 0.0012
# What slows memory down, as shares of its time.
_HALO_COST = 0.03
_CROWDING_COST = 0.05
_NARROW_COST = 0.04


def applies(region: Region) -> bool:
    """Whether it is one float sum, and some short kept axes shift a read along the summed ones."""
    group = region.group
    if len(group.reductions) != 1 or group.lookups or any(map(group.space_of, group.writes)):
        return False
    node, taps = group.reductions[0].reduce, _taps(region)
    is_short = isinstance(count := region.extent(taps), int) and 1 < count <= MOST_UNROLLED_WINDOW
    return node.monoid == "add" and node.dtype.is_float and is_short


def configs(region: Region) -> Estimates:
    sums = Sums(region)
    indices = [i for read in region.group.reads for i in read.at]
    shifted = expr.indices(*(i for i in indices if expr.indices(i).intersection(sums.taps)))
    patches = Stencil(region, indices, [axis for axis in sums.summed if axis in shifted], sums.order[-1])
    widths = (16, 32) if patches.fastest in sums.channels else (1,)
    for (at, runs), vector in itertools.product(enumerate(patches.patches()), patches.vectors()):
        thread = _Thread(sums, patches, runs, vector)
        if at == 0 or (thread.compile_seconds < _MOST_COMPILE_SECONDS and thread.registers < 256):
            for warps, width in itertools.product((2, 4, 8), widths):
                lanes = width * vector, 32 * warps // width
                # As many pieces as give each multiprocessor so many warps.
                blocks = (region.target.multiprocessors * count // warps for count in (8, 12, 16, 24, 48))
                most = math.ceil(thread.patches / lanes[1])
                for pieces in {max(min(n * lanes[0] // thread.channels, most), 1) for n in blocks}:
                    config = Config("taps", warps, lanes, tuple(runs.get(axis, 1) for axis in sums.summed), pieces)
                    yield config, thread.microseconds(config)


def _taps(region: Region) -> Band:
    group = region.group
    dims = (expr.indices(i) for read in group.reads for i in read.at)
    shifting = {axis for axes in dims if axes.intersection(group.space_of(group.reductions[0])) for axis in axes}
    return tuple(axis for axis in group.kept if axis in shifting)


class Sums:
    """In the group's own axes. The region merges summed ones, which only the padding tells apart."""

    def __init__(self, region: Region) -> None:
        self.region, self.taps, (self.element,) = region, _taps(region), region.group.reductions
        group = region.group
        offset = region.leader.buffer.offset((group.reads + group.writes)[region.accesses.index(region.leader)].at)
        space = group.space_of(self.element)
        self.order = memory_order(offset, [a for a in (*group.kept, *space) if a not in self.taps], region.buckets)
        self.summed = tuple(axis for axis in self.order if axis in space)
        self.channels = tuple(axis for axis in self.order if axis not in space)


class _Thread:
    """What one does in a step."""

    def __init__(self, sums: Sums, patches: Stencil, runs: Runs, vector: int) -> None:
        self.region = region = sums.region
        self.taps, outputs = region.most(sums.taps), math.prod(runs.values())
        unrolled = {**runs, **{axis: int(axis.extent) for axis in sums.taps}}
        each = (patches.traffic(region.buffers[x], index, unrolled, vector) for x, index in region.group.reads)
        self.loads, self.totals = sum(each, Traffic()), self.taps * vector
        self.patches = math.prod(math.ceil(region.most([axis]) / runs.get(axis, 1)) for axis in sums.summed)
        self.channels, self.moved = region.most(sums.channels), sum(access.bytes for access in region.accesses)
        self.instructions = outputs * self.totals + self.loads.instructions + _STEP_INSTRUCTIONS
        self.is_column, self.itemsize = patches.fastest in sums.channels, patches.itemsize
        # Where lanes lie along rows, the assembler spends few registers, and waits for loads in several turns.
        self.latency = _LATENCY_US + _LOAD_US * self.loads.accesses * (not self.is_column)
        self.registers = 20 + 1.1 * self.totals + (1.05 if self.is_column else 0.25) * self.loads.words
        operations = outputs * self.taps + 2 * self.loads.elements / vector
        self.compile_seconds = stencil.compile_seconds(self.loads.accesses, operations)
        self.halo = self.loads.elements * patches.itemsize * self.patches * self.channels / vector / self.moved - 1

    def microseconds(self, config: Config) -> float:
        """All blocks are equally long, so they run in whole waves."""
        target, (width, height) = self.region.target, config.lanes
        turns = math.ceil(math.ceil(config.pieces * self.channels / width) / target.multiprocessors)
        resident = min(max(stencil.resident_threads(self.registers) // config.threads, 1), turns)
        steps = math.ceil(self.patches / config.pieces / height)
        instructions = steps * self.instructions + _SUMMING_INSTRUCTIONS * self.totals
        waiting = math.ceil(turns / resident) * (steps * self.latency + instructions * _STALL_US)
        # Neighbours share their halos through the L1 cache, unless too much is on its way.
        crowding = resident * config.threads * self.loads.words * 4 / target.shared_bytes
        slowness = 1 + _HALO_COST * self.halo + _CROWDING_COST * crowding + 0.02 * (config.warps != 4)
        slowness += _NARROW_COST * self.is_column * 64 / (width * self.itemsize)
        moving = (self.moved * slowness + 8 * config.pieces * self.channels * self.taps) / target.bytes_per_us
        threads = turns * config.threads
        return _LAUNCHES_US + stencil.microseconds(
            moving, threads * instructions, threads * steps * self.loads.lines, waiting
        )
