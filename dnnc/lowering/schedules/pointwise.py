"""The pointwise schedule: every element by itself.

The axes are walked as one band, or as a tile over the fastest axis of the result and that of a source which
disagrees. A lane may take a run of neighbours along an axis; their accesses are then joined into vectors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from dnnc.ir import expr
from dnnc.ir.expr import Index, Size
from dnnc.lowering.emitter import Emitter, Point
from dnnc.lowering.kernel import Kernel
from dnnc.lowering.region import Band, Region
from dnnc.lowering.schedules import cost
from dnnc.lowering.schedules.config import Config, Estimates, powers_of_two
from dnnc.lowering.schedules.tail import with_tail
from dnnc.lowering.target import SECTOR_BYTES, next_power_of_two

MOST_UNROLLED_OPS = 4096
_SHORT_AXIS = 7
_WARP_VECTOR = 256
_SLIDING_BYTES = 8


def configs(region: Region) -> Estimates:
    for unroll in _unrollings(region):
        yield from tilings(region, "pointwise", unroll, _unroll_overhead(region, unroll))


def tilings(region: Region, schedule: str, unroll: tuple[int, ...], overhead: float) -> Estimates:
    run, runs = math.prod(unroll), dict(zip(region.kept, unroll, strict=True))
    extents = dict(zip(region.kept, _lane_extents(region, unroll), strict=True))
    is_crossed = _crossing(region, unroll) is not None
    # A thread that slides a window across memory still wants neighbours along it, where those make a vector.
    slides_across = schedule == "window" and run > 1 and unroll[-1] == 1
    widest = _SLIDING_BYTES // region.leader.buffer.dtype.itemsize
    vector = min(cost.vector_width(region, region.leader, region.kept[-1]), widest) if slides_across else 1
    for count in (1, 3) if is_crossed else (1,):
        bands = _bands(region, unroll, count)
        sizes = [expr.product(extents[axis] for axis in band) for band in bands]
        # A run-time size does not limit the tile, so that one kernel serves them all.
        limits = [next_power_of_two(size) if isinstance(size, int) else 1 << 14 for size in sizes]
        for warps, per_thread in itertools.product((4, 8, 16), (1, 2, 4, 8, 16, 32, 64)):
            if per_thread > 1 and (per_thread * run > 64 or per_thread * run * region.ops > MOST_UNROLLED_OPS):
                continue
            repeats = 0.06 * abs(math.log2(per_thread / vector)) * (run > 1)
            for lanes in _tiles(warps * 32 * per_thread, limits):
                # A flat walk gathers across a crossing, so only what one warp reads at once is contiguous.
                together = [min(lanes[0], _WARP_VECTOR)] if count == 1 and is_crossed else lanes
                reach = cost.reach(region, zip(bands, together, strict=True), runs)
                fixed = ((size, n) for size, n in zip(sizes, lanes, strict=True) if isinstance(size, int))
                padding = math.prod(itertools.starmap(cost.padding, fixed))
                config = Config(schedule, warps, lanes, unroll)
                footprint = cost.Footprint(reach, math.prod(lanes) * run, padding, overhead=overhead + repeats)
                yield config, cost.estimate(region, config, footprint)


def build(region: Region, config: Config) -> list[Kernel]:
    return [nest(region, config, region.emitter())]


def nest(
    region: Region, config: Config, emitter: Emitter, prepare: Callable[[Sequence[Point]], None] = lambda _: None
) -> Kernel:
    """`prepare` is handed a lane's points before the results are computed at them."""
    builder = emitter.builder
    extents = dict(zip(region.kept, _lane_extents(region, config.unroll), strict=True))
    bands = _bands(region, config.unroll, len(config.lanes))
    sizes = [expr.product(extents[axis] for axis in band) for band in bands]
    counts = [expr.ceildiv(size, lanes) for size, lanes in zip(sizes, config.lanes, strict=True)]
    blocks = expr.product(counts)
    axes = [builder.axis(lanes) for lanes in config.lanes]
    if len(bands) == 3 and _tiles_share_sectors(region, bands[1] + bands[2]):
        builder.eviction = "evict_last"

    def compute(block: Size, is_whole: bool = False) -> None:
        starts: dict[Index, Size] = {}
        for band, size, axis, lanes, tile in zip(
            bands, sizes, axes, config.lanes, expr.unflatten(block, counts), strict=True
        ):
            position = builder.variable("i", tile * lanes + builder.lanes(axis), size, () if is_whole else None)
            starts |= zip(band, expr.unflatten(position, [extents[a] for a in band]), strict=True)
        points = []
        for offsets in itertools.product(*map(range, config.unroll)):
            steps = zip(region.kept, config.unroll, offsets, strict=True)
            points.append(region.point({axis: starts[axis] * run + offset for axis, run, offset in steps}))
        prepare(points)
        emitter.write(region.writes((), points), builder.validity(*starts.values()))

    if len(bands) == 1 and math.prod(config.unroll) == 1:
        with_tail(builder, sizes[0], config.lanes[0], compute)
    else:
        compute(builder.block_id(blocks))
    return builder.finish(f"{region.name}_{config.schedule}", blocks, config.warps)


def vector_runs(region: Region, axis: Index) -> list[int]:
    """The runs along `axis` that divide it, and so can be joined into vectors."""
    return [run for run in (2, 4, 8, 16) if expr.content(axis.extent) % run == 0]


def unrolled(region: Region, runs: dict[Index, int]) -> tuple[int, ...]:
    return tuple(runs.get(axis, 1) for axis in region.kept)


def _unrollings(region: Region) -> Iterator[tuple[int, ...]]:
    """Besides none: across a short axis that source and result disagree on, and along one read with gaps or repeats."""
    yield unrolled(region, {})
    fastest = [axis for access in region.major if (axis := region.fastest(access))]
    short = {axis: axis.extent for axis in fastest if isinstance(axis.extent, int) and axis.extent <= _SHORT_AXIS}
    whole = dict(list(short.items())[:1]) if len(set(fastest)) > 1 else {}
    along = next((axis for axis in reversed(region.kept) if axis not in whole), None)
    if along and (whole or _is_uneven(region, along)):
        for run in (1, *vector_runs(region, along)):
            if run * math.prod(whole.values()) * region.ops <= MOST_UNROLLED_OPS:
                yield unrolled(region, {**whole, along: run})


def _is_uneven(region: Region, axis: Index) -> bool:
    return any(
        0 < region.stride(access, axis) <= _SHORT_AXIS and region.stride(access, axis) != 1 for access in region.major
    )


def _unroll_overhead(region: Region, unroll: tuple[int, ...]) -> float:
    """Accesses that are not vectors cost instructions, and a change of layout where others are."""
    along = next(
        ((axis, run) for axis, run in zip(region.kept[::-1], unroll[::-1], strict=True) if run != axis.extent), None
    )
    if along is None or not _is_uneven(region, along[0]):
        return 0
    widest = max(access.buffer.dtype.itemsize for access in region.major)
    return 0.1 * abs(math.log2(along[1] * widest / 16))


def _lane_extents(region: Region, unroll: tuple[int, ...]) -> list[Size]:
    return [expr.ceildiv(axis.extent, run) for axis, run in zip(region.kept, unroll, strict=True)]


def _crossing(region: Region, unroll: tuple[int, ...]) -> tuple[Index, Index] | None:
    """Of the axes that lanes run along: a source's fastest, and the result's, if they differ."""
    axes = [axis for axis, extent in zip(region.kept, _lane_extents(region, unroll), strict=True) if extent != 1]
    for access in region.major:
        fastest = min(
            (a for a in axes if region.stride(access, a)), key=lambda a: region.stride(access, a), default=None
        )
        if fastest not in (None, *axes[-1:]) and region.stride(access, axes[-1]):
            assert fastest is not None
            return fastest, axes[-1]
    return None


def _bands(region: Region, unroll: tuple[int, ...], count: int) -> list[Band]:
    if count == 1:
        return [region.kept]
    crossing = _crossing(region, unroll)
    assert crossing is not None
    return [tuple(axis for axis in region.kept if axis not in crossing), crossing[:1], crossing[1:]]


def _tiles_share_sectors(region: Region, crossing: Band) -> bool:
    """Rows that start inside a memory sector: L2 should keep it until the neighbouring tile has used its part."""
    return any(
        max(region.stride(access, axis) for axis in crossing) * access.buffer.dtype.itemsize % SECTOR_BYTES
        for access in region.major
    )


def _tiles(size: int, limits: Sequence[int]) -> Iterator[tuple[int, ...]]:
    if len(limits) == 1:
        yield (min(size, limits[0]),)
        return
    for across, along in itertools.product(
        powers_of_two(8, min(limits[1], 512)), powers_of_two(8, min(limits[2], 1024))
    ):
        if across * along == size or (across * along < size and (across, along) == (limits[1], limits[2])):
            yield min(size // (across * along), limits[0]), across, along
