"""The legal ways to share rows among blocks, and their costs, for the row and the column schedule alike."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from dnnc.ir import expr
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import cost, reduction
from dnnc.lowering.schedules.config import Config, powers_of_two
from dnnc.lowering.target import next_power_of_two

_SHORTEST_SPLIT = 2048
_SCRATCH_SHARE = 0.015
_FREE_SCRATCH = 1 << 16


class Rows:
    """The sizes of a region with reductions."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.count = region.most(region.kept)
        self.length = region.buckets.most(reduction.longest_row(region))
        self.band = max(region.spaces.values(), key=region.most)
        self.stages = reduction.stages(region)
        self.states = reduction.state_size(region.group.reductions)
        self.writes_rows = reduction.writes_rows(region)
        self.bytes = sum(access.bytes for access in region.accesses)
        self.read_share = sum(access.bytes for access in region.accesses if not access.is_write) / self.bytes
        self.is_count_fixed = isinstance(region.extent(region.kept), int)
        self.most_lanes = next_power_of_two(self.count) if self.is_count_fixed else 1 << 14
        """Over rows. A run-time count does not limit the tile, so that one kernel serves them all."""

    def covers(self) -> Iterator[tuple[int, int]]:
        """Lanes and unrolled tiles that hold a whole row: 384 is 512 lanes, or three times 128."""
        lanes = next_power_of_two(self.length)
        yield lanes, 1
        if not expr.symbols(self.region.extent(self.band)):
            narrower = [lanes >> halvings for halvings in (1, 2, 3, 4) if lanes >> halvings > 1]
            yield from ((n, math.ceil(self.length / n)) for n in narrower)
            if 1 < self.length <= 32:
                yield 1, self.length

    def splits(self, config: Config) -> Iterator[Config]:
        """The config with whole rows, and with as many pieces as fill the GPU."""
        yield config
        steps = self.length // (config.lanes[1] * config.unroll[0])
        tiles = math.ceil(self.count / config.lanes[0])
        for waves in (2, 4, 8, 16, 32) if self.length >= _SHORTEST_SPLIT and self.stages else ():
            pieces = min(self.region.target.multiprocessors * waves // tiles, steps)
            if pieces > 1 and self.fits_scratch(pieces):
                # The fewest pieces that need no more steps, so that all of them have the same work.
                whole = math.ceil(self.length / (config.lanes[1] * config.unroll[0]))
                yield replace(config, pieces=math.ceil(whole / math.ceil(whole / pieces)))

    def fits_scratch(self, pieces: int) -> bool:
        return self.count * pieces * self.states * 4 <= max(self.bytes * _SCRATCH_SHARE, _FREE_SCRATCH)

    def estimate(self, config: Config, threads_along_row: float, overhead: float = 0) -> tuple[Config, float]:
        region, (rows, lanes), (unroll,) = self.region, config.lanes, config.unroll
        pieces = math.ceil(self.length / (lanes * unroll)) if config.lag else config.pieces
        steps = math.ceil(self.length / (lanes * unroll * pieces))
        per_thread = rows * lanes * unroll / config.threads
        overhead += max(per_thread * region.ops / 4096 - 1, 0)  # a long chain, unrolled, is slow to compile
        sweeps = len(self.stages) + self.writes_rows
        passes = 1.0 if config.lag or steps * pieces == 1 else 1 + (sweeps - 1) * self.read_share
        if pieces == 1 and rows * self.length * region.target.multiprocessors * 32 < region.target.l2_bytes:
            passes = 1 + (passes - 1) / 4
        padding = cost.padding(self.length, lanes * unroll * pieces)
        padding *= cost.padding(self.count, rows) if self.is_count_fixed else 1
        # Each fold across threads costs shuffles, and across warps a barrier, once for all the steps.
        folds = self.states * (math.log2(max(threads_along_row, 1)) + 6 * (threads_along_row > 32))
        rows_per_thread = max(rows * max(threads_along_row, 1) / config.threads, 1)
        overhead += 0.04 * folds * rows_per_thread / (per_thread * steps) + 0.002 * unroll
        blocks = math.ceil(self.count / rows) * pieces
        in_flight = blocks * rows * lanes * unroll / (self.count * self.length) * self.bytes * self.read_share
        overhead += max(min(self.bytes, 8e6) / max(in_flight, 1) - 1, 0) if steps > 1 else 0
        overhead += 8 * self.count * pieces * self.states * 4 / self.bytes * (pieces > 1)
        overhead += 0.01 * max(math.log2(blocks / region.target.multiprocessors / 8), 0) * (config.pieces > 1)
        reach = cost.reach(region, [(region.kept, rows), (self.band, lanes * unroll)], {})
        kernels = 2 if config.lag else len(self.stages) + 1 if pieces > 1 else 1
        serial_steps = steps * sweeps if steps > 1 else 1
        footprint = cost.Footprint(reach, rows * lanes * unroll, padding, serial_steps, passes, kernels, overhead)
        return config, cost.estimate(region, config, footprint)

    def row_counts(self, lanes: int, unroll: int, warps: int, per_thread: tuple[int, int]) -> list[int]:
        """The tile heights that give a thread this many elements, or come nearest."""
        least, most = (max(n * warps * 32 // (lanes * unroll), 1) for n in per_thread)
        fits = lanes * unroll <= per_thread[1] * warps * 32
        return powers_of_two(least, min(1 << most.bit_length() - 1, self.most_lanes)) if fits else []
