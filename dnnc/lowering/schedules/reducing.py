"""The legal ways to share rows among blocks, and their costs, for the row and the column schedule alike."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from dnnc.ir import expr
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import cost, reduction
from dnnc.lowering.schedules.block import writes_last
from dnnc.lowering.schedules.config import Config, powers_of_two
from dnnc.lowering.target import next_power_of_two

_SHORTEST_SPLIT = 2048
_SCRATCH_SHARE = 0.015
_FREE_SCRATCH = 1 << 16
_BYTES_IN_FLIGHT = 8e6
_LAGGED_LAUNCHES = 3
"""One clears its scratch, and the lag leaves the GPU idle for about as long as another."""


class Rows:
    """The sizes of a region with reductions."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.count = region.most(region.kept)
        self.fill = math.sqrt(region.buckets.least(region.extent(region.kept)) / self.count)
        """The share of `count` that a call in these buckets typically has."""
        self.band = max(region.spaces.values(), key=region.most)
        self.length = region.most(self.band)
        self.stages = reduction.stages(region)
        self.states = reduction.state_size(region.group.reductions)
        self.writes_rows = reduction.writes_rows(region)
        self.writes_last = writes_last(region)
        self.bytes = sum(access.bytes for access in region.accesses)
        self.read_share = sum(access.bytes for access in region.accesses if not access.is_write) / self.bytes
        self.is_count_fixed = isinstance(region.extent(region.kept), int)
        self.most_lanes = next_power_of_two(self.count) if self.is_count_fixed else 1 << 14
        """Over rows. A run-time count does not limit the tile, so that one kernel serves them all."""

    def whole_rows(self) -> Iterator[tuple[int, int]]:
        """Lanes and unrolled tiles that hold a whole row: 384 is 512 lanes, or three times 128."""
        lanes = next_power_of_two(self.length)
        yield lanes, 1
        if not expr.symbols(self.region.extent(self.band)):
            narrower = [lanes >> halvings for halvings in (1, 2, 3, 4) if lanes >> halvings > 1]
            yield from ((n, math.ceil(self.length / n)) for n in narrower)
            if 1 < self.length <= 32:
                yield 1, self.length

    def tiles(self, config: Config) -> tuple[int, int]:
        """How many tiles of rows there are, and how many steps cover one."""
        rows, inner = reduction.covers(self.region, config)
        most = self.region.buckets.most
        return most(rows.tiles), math.ceil(most(inner[self.band].tiles) / config.unroll[0])

    def splits(self, config: Config) -> Iterator[Config]:
        """The config with whole rows, and with as many pieces as fill the GPU."""
        yield config
        tiles, steps = self.tiles(config)
        for waves in (2, 4, 8, 16, 32) if self.length >= _SHORTEST_SPLIT and self.stages else ():
            pieces = min(self.region.target.multiprocessors * waves // tiles, steps)
            if pieces > 1 and self.fits_scratch(pieces):
                # The fewest pieces that need no more steps, so that all of them have the same work.
                yield replace(config, pieces=math.ceil(steps / math.ceil(steps / pieces)))

    def fits_scratch(self, pieces: int) -> bool:
        return self.count * pieces * self.states * 4 <= max(self.bytes * _SCRATCH_SHARE, _FREE_SCRATCH)

    def estimate(
        self, config: Config, threads_along_row: float, crosses_warps: bool, overhead: float = 0
    ) -> tuple[Config, float]:
        region, (rows, lanes), (unroll,) = self.region, config.lanes, config.unroll
        tiles, all_steps = self.tiles(config)
        pieces = all_steps if config.lag else config.pieces
        steps, elements = math.ceil(all_steps / pieces), rows * lanes * unroll
        padding = (
            steps * pieces * lanes * unroll / self.length * (tiles * rows / self.count if self.is_count_fixed else 1)
        )
        sweeps = len(self.stages) + self.writes_last
        overhead += self._instructions(config, threads_along_row, crosses_warps, steps)
        overhead += self._idleness(tiles * pieces, elements) * (steps > 1)
        if pieces > 1:
            overhead += 8 * self.count * pieces * self.states * 4 / self.bytes
        if config.pieces > 1:
            # Each writing block merges all the pieces of its rows.
            overhead += max(self.count * pieces**2 * self.states * 4 / self.bytes - 0.5, 0) * self.writes_last / 2
            overhead += 0.02 * max(math.log2(tiles * pieces / region.target.multiprocessors / 8), 0)
        rereads = 0 if config.lag or steps * pieces == 1 else (sweeps - 1) * self.read_share
        stays_cached = pieces == 1 and rows * self.length * region.target.multiprocessors * 32 < region.target.l2_bytes
        is_all_cached = self.bytes * self.read_share < region.target.l2_bytes / 2
        footprint = cost.Footprint(
            reach=cost.reach(region, [(region.kept, rows), (self.band, lanes * unroll)], {}),
            elements=elements,
            padding=padding,
            steps=steps * sweeps if steps > 1 else 1,
            passes=1 + rereads / (4 if is_all_cached else 1.5 if stays_cached else 1),
            kernels=_LAGGED_LAUNCHES if config.lag else len(self.stages) + 1 if pieces > 1 else 1,
            overhead=overhead,
        )
        return config, cost.estimate(region, config, footprint)

    def _instructions(self, config: Config, threads_along_row: float, crosses_warps: bool, steps: int) -> float:
        (rows, lanes), (unroll,) = config.lanes, config.unroll
        per_thread, threads = rows * lanes * unroll / config.threads, max(threads_along_row, 1)
        # Each fold across threads costs shuffles, and across warps a barrier, once for all the steps.
        folds = self.states * (math.log2(threads) + 6 * crosses_warps) * max(rows * threads / config.threads, 1)
        divisions = not reduction.shows_contiguity(self.region, config)
        slow_to_compile = max(per_thread * self.region.ops / 4096 - 1, 0)
        return 0.08 * folds / (per_thread * steps) + 0.001 * unroll + 0.8 * divisions + slow_to_compile

    def _idleness(self, blocks: int, elements: int) -> float:
        """A block that loops waits for each step's loads, so it takes enough blocks to keep memory busy."""
        share = blocks * elements / (self.count * self.length) * self.fill
        return max(min(self.bytes, _BYTES_IN_FLIGHT) / max(share * self.bytes * self.read_share, 1) - 1, 0)

    def row_counts(self, lanes: int, unroll: int, warps: int, per_thread: tuple[int, int]) -> list[int]:
        """The tile heights that give a thread this many elements, or come nearest."""
        least, most = (max(n * warps * 32 // (lanes * unroll), 1) for n in per_thread)
        fits = lanes * unroll <= per_thread[1] * warps * 32
        return powers_of_two(least, min(1 << most.bit_length() - 1, self.most_lanes)) if fits else []
