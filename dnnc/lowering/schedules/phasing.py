"""The legal configs of rows in phases, and their costs."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from dnnc.lowering.region import Region
from dnnc.lowering.schedules import cost
from dnnc.lowering.schedules.block import MERGE_TILE, covers, lanes_are_kept, state_size
from dnnc.lowering.schedules.config import Estimates, powers_of_two
from dnnc.lowering.schedules.phased import Phased, Phases
from dnnc.lowering.target import VECTOR_BYTES, next_power_of_two

_MOST_SCRATCH = 0.06
_FREE_SCRATCH = 1 << 16
_LAG_BYTES = (4 << 20, 8 << 20, 12 << 20)


def configs(region: Region) -> Estimates:
    if (phases := Phases.of(region)) is None:
        return
    lanes, group = phases.lanes, region.group
    is_column = lanes_are_kept(lanes)
    if not (is_column or group.guest):
        return
    (band,) = lanes.spaces.values()
    count, length = lanes.most(lanes.kept), lanes.most(band)
    vector = VECTOR_BYTES // lanes.leader.buffer.dtype.itemsize
    reading = sum(access.buffer.dtype.itemsize for access in lanes.major if not access.is_write)
    moved = sum(access.bytes for access in region.accesses)
    states = state_size((group.guest or group).reductions)

    def estimate(config: Phased, pieces: int) -> Estimates:
        scratch = count * pieces * states * 4
        if scratch > max(moved * _MOST_SCRATCH, _FREE_SCRATCH) and pieces > 1:
            return
        rows, _ = covers(lanes, config)
        most, elements = region.buckets.most, math.prod(config.lanes + config.unroll)
        padding = most(rows.tiles) * most(phases.steps(config)) * elements / (count * length)
        footprint = cost.Footprint(
            reach=cost.reach(lanes, [(lanes.kept, config.lanes[0]), (band, config.lanes[1] * config.unroll[0])], {}),
            elements=elements,
            padding=padding,
            passes=1 if config.lag else 1 + count * length * reading / moved,
            kernels=3,
            overhead=3 * scratch / moved + 0.1 * bool(config.lag),
        )
        yield config, cost.estimate(lanes, config, footprint)

    for warps, unroll in itertools.product((4, 8), (2, 4, 8, 16)):
        tile = warps * 32 * vector
        widths = powers_of_two(4 * vector, min(next_power_of_two(lanes.most(lanes.kept[-1:])), 512))
        for height in widths if is_column else {max(tile // next_power_of_two(length), 1), 1, warps}:
            config = Phased("column" if is_column else "row", warps, (height, tile // height), (unroll,))
            steps, tiles = map(region.buckets.most, (phases.steps(config), covers(lanes, config)[0].tiles))
            if unroll > 2 and config.lanes[1] * unroll >= 2 * length:
                continue
            for waves in (4, 8, 16):
                pieces = max(min(region.target.multiprocessors * waves // tiles, steps), 1)
                pieces = math.ceil(steps / math.ceil(steps / pieces))
                yield from estimate(replace(config, pieces=pieces, merged=_merged(phases, pieces, 0)), pieces)
            span = phases.cohort(config)
            if span and count >= 4 * span and (cohort := span * length * reading) < region.target.l2_bytes / 3:
                merged = _merged(phases, steps, span // phases.width)
                for lag in {math.ceil(size / cohort) for size in _LAG_BYTES}:
                    yield from estimate(replace(config, lag=lag, merged=merged), steps)


def _merged(phases: Phases, pieces: int, cohort_rows: int) -> int:
    """As many rows as one step can merge, but a sector's worth. They divide a cohort."""
    width = next_power_of_two(phases.width)
    rows = max(MERGE_TILE // 4 // (width * next_power_of_two(pieces)), 8 // width, 1)
    return math.gcd(rows, cohort_rows)
