"""The legal configs of rows in phases, and their costs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from dnnc.lowering.region import Region
from dnnc.lowering.schedules import cost
from dnnc.lowering.schedules.block import MERGE_TILE, covers, lanes_are_kept, state_size
from dnnc.lowering.schedules.config import Estimates, powers_of_two
from dnnc.lowering.schedules.phased import Phased, Phases
from dnnc.lowering.target import VECTOR_BYTES, next_power_of_two

_MOST_SCRATCH = 0.06
_FREE_SCRATCH = 1 << 16
_LAG_BYTES = (5 << 20, 8 << 20, 11 << 20)
_BEST_LAG_BYTES = 9 << 20
_LOADED_AHEAD = 96
"""The bytes that the assembler lets a looping thread ask for before it waits."""


def configs(region: Region) -> Estimates:
    """Where memory runs along the rows, their own blocks merge them well enough, unless there is a guest."""
    phases = Phases.of(region)
    if phases and (lanes_are_kept(phases.lanes) or region.group.guest):
        sizes = _Sizes(phases)
        for tile in sizes.tiles():
            yield from sizes.in_turn(tile)
            yield from sizes.lagged(tile)


class _Sizes:
    def __init__(self, phases: Phases) -> None:
        self.phases, self.lanes, group = phases, phases.lanes, phases.region.group
        (self.band,) = self.lanes.spaces.values()
        self.count, self.length = self.lanes.most(self.lanes.kept), self.lanes.most(self.band)
        self.reading = self.lanes.bytes_read
        self.bytes = sum(access.bytes for access in self.lanes.accesses)
        self.states = sum(min(state_size([x]), 2) for x in (group.guest or group).reductions)
        self.is_column = lanes_are_kept(self.lanes)

    def tiles(self) -> Iterator[Phased]:
        """Each gives a thread one vector."""
        vector = VECTOR_BYTES // self.lanes.leader.buffer.dtype.itemsize
        widths = powers_of_two(4 * vector, min(next_power_of_two(self.lanes.most(self.lanes.kept[-1:])), 32 * vector))
        for warps, unroll in itertools.product((2, 4, 8), (2, 4, 8, 16)):
            size = warps * 32 * vector
            for height in widths if self.is_column else {max(size // next_power_of_two(self.length), 1), 1, warps}:
                if unroll == 2 or size // height * unroll < 2 * self.length:
                    yield Phased("column" if self.is_column else "row", warps, (height, size // height), (unroll,))

    def in_turn(self, tile: Phased) -> Estimates:
        steps, tiles = self._grid(tile)
        for waves in (2, 4, 8):
            wanted = max(min(self.lanes.target.multiprocessors * waves * 4 // tile.warps // tiles, steps), 1)
            pieces = math.ceil(steps / math.ceil(steps / wanted))
            config = replace(tile, pieces=pieces, merged=self._merged(pieces, 0))
            in_flight = tiles * pieces * tile.threads * min(self._thread_bytes(tile), _LOADED_AHEAD)
            idleness = 0.2 * max(min(self.bytes / 4, 6e6) / in_flight - 1, 0)
            overhead = self.count * self.length * self.reading / self.bytes + idleness + pieces / 20000
            yield from self._estimate(config, pieces, self.count, overhead + 6 / self._thread_bytes(tile))

    def lagged(self, tile: Phased) -> Estimates:
        """A job's wait for its ticket, its data and other jobs is paid for by the bytes that its threads hold."""
        span, (steps, _) = self.phases.cohort(tile), self._grid(tile)
        if not span or self.count < 4 * span:
            return
        cohort, capacity = span * self.length * self.reading, self.lanes.target.l2_bytes / 4
        lags = {min(math.ceil(size / cohort), self.count // span) for size in _LAG_BYTES}
        for lag in lags if cohort < 1.25 * capacity else ():
            config = replace(tile, lag=lag, merged=self._merged(steps, span // self.phases.width))
            waits, evicted = max(1 - lag * cohort / _BEST_LAG_BYTES, 0), max((lag + 0.5) * cohort / capacity - 1, 0)
            latency = (50 if self.is_column else 25) / min(self._thread_bytes(tile), 256) + 0.02 * tile.warps
            overhead = latency + 0.3 * waits + 0.4 * evicted + cohort / self.bytes + steps / 4000
            yield from self._estimate(config, steps, span, overhead)

    def _estimate(self, config: Phased, pieces: int, abreast: int, overhead: float) -> Estimates:
        scratch = self.count * pieces * self.states * 4
        if pieces == 1 or scratch <= max(self.bytes * _MOST_SCRATCH, _FREE_SCRATCH):
            (height, width), (unroll,) = config.lanes, config.unroll
            padding = math.prod(self._grid(config)) * height * width * unroll / (self.count * self.length)
            across = max(abreast, height) if self.is_column else height
            overhead += 2 / (height * self.lanes.leader.buffer.dtype.itemsize) * self.is_column
            footprint = cost.Footprint(
                reach=cost.reach(self.lanes, [(self.lanes.kept, across), (self.band, width * unroll)], {}),
                elements=height * width * 2,
                padding=padding,
                kernels=3,
                overhead=overhead + 3 * scratch / self.bytes + 0.1 * (self._thread_bytes(config) > 256),
            )
            yield config, cost.estimate(self.lanes, config, footprint)

    def _grid(self, config: Phased) -> tuple[int, int]:
        """How many steps cover a lane, and how many tiles the lanes."""
        most = self.lanes.buckets.most
        return most(self.phases.steps(config)), most(covers(self.lanes, config)[0].tiles)

    def _thread_bytes(self, config: Phased) -> float:
        return math.prod(config.lanes + config.unroll) * self.reading / config.threads

    def _merged(self, pieces: int, cohort_rows: int) -> int:
        """As many rows as one step can merge, but a sector's worth. They divide a cohort."""
        width = next_power_of_two(self.phases.width)
        return math.gcd(max(MERGE_TILE // 4 // (width * next_power_of_two(pieces)), 8 // width, 1), cohort_rows)
