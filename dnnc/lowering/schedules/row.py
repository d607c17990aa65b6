"""The row schedule: memory runs along a reduced axis. Many short rows a block, one resident row, or a long one."""

from __future__ import annotations

import itertools
import math

from dnnc.ir.dtypes import F32
from dnnc.ir.reductions import state_dtypes
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import cost, phasing, staged
from dnnc.lowering.schedules.config import Config, Estimates, powers_of_two
from dnnc.lowering.schedules.reducing import Rows
from dnnc.lowering.schedules.walk import ragged_start
from dnnc.lowering.target import VECTOR_BYTES, next_power_of_two

_LAGGED_PIECES = ((4096, 1), (8192, 1), (16384, 1), (1024, 5), (2048, 3), (1024, 7))
_MOST_LAGGED_PIECES = 1024
_BEST_LAG_BYTES = 6 << 20


def configs(region: Region) -> Estimates:
    yield from phasing.configs(region)
    rows = Rows(region)
    leader = region.leader
    itemsize = leader.buffer.dtype.itemsize
    width = cost.vector_width(region, leader, rows.band[-1]) if rows.band else 1
    is_ragged = ragged_start(region, rows.band) is not None

    def estimate(config: Config, overhead: float = 0) -> tuple[Config, float]:
        vector = VECTOR_BYTES // itemsize if is_ragged and config.lanes[0] == 1 else width
        threads = min(config.lanes[1] / vector, config.threads)
        # One instruction should cover whole cache lines, unless a thread has a short row to itself.
        stretch = config.lanes[1] * itemsize
        if config.unroll[0] > 1:
            scatter = rows.length * itemsize / 400 if config.lanes[1] == 1 else 8 / stretch
            overhead += scatter * (1 + 4 * rows.writes_rows)
        # Small blocks draw while others load.
        overhead += 0.1 * region.draws * max(math.log2(config.lanes[0] * min(rows.length, 1024) / 1024), 0)
        return rows.estimate(config, threads, threads > 32, overhead + 0.1 * (vector * itemsize < 4))

    for (lanes, unroll), warps in itertools.product(rows.whole_rows(), (1, 2, 4, 8, 16)):
        for count in rows.row_counts(lanes, unroll, warps, (4, 64)):
            yield estimate(Config("row", warps, (count, lanes), (unroll,)))

    if width * itemsize < VECTOR_BYTES and staged.applies(region):
        lanes = next_power_of_two(rows.length)
        for warps in (2, 4, 8):
            for count in rows.row_counts(lanes, 1, warps, (8, 32)):
                if count >= VECTOR_BYTES // itemsize // width:
                    config = Config("staged", warps, (count, lanes), (1,))
                    yield rows.estimate(
                        config,
                        max(config.threads / count, 1),
                        config.threads > 32 * count,
                        _staging_overhead(rows, config),
                    )

    tiles = powers_of_two(
        min(256, next_power_of_two(region.most(rows.band[-1:]))), min(8192, next_power_of_two(rows.length))
    )
    for lanes, unroll, warps in itertools.product(tiles, (1, 2, 4, 8), (4, 8, 16)):
        for count in rows.row_counts(lanes, 1, warps, (2, 16)) if lanes * unroll < rows.length else ():
            for config in rows.splits(Config("row", warps, (count, lanes), (unroll,))):
                yield estimate(config)

    can_lag = len(rows.stages) == 1 and rows.writes_last
    if can_lag and all(dtype is F32 for element in rows.stages[0] for dtype in state_dtypes(element.reduce)):
        tensors = max(sum(not access.is_write for access in region.major), 1)
        for (lanes, unroll), warps, megabytes in itertools.product(_LAGGED_PIECES, (4, 8), (1, 4, 6, 8)):
            piece = lanes * unroll
            config = Config("row", warps, (1, lanes), (unroll,), lag=(megabytes << 20) // (piece * itemsize))
            _, pieces = rows.tiles(config)
            if 1 < pieces <= _MOST_LAGGED_PIECES and piece <= 64 * 32 * warps and rows.fits_scratch(pieces):
                sizes = rows.length * itemsize, megabytes << 20, piece * itemsize
                yield estimate(config, _lag_overhead(region, *(size * tensors for size in sizes)))


def _staging_overhead(rows: Rows, config: Config) -> float:
    """The trips through shared memory pay where they spare ragged stores, and most on the shortest rows."""
    return 0.2 * (not rows.writes_rows) + rows.length / 500 + 0.015 * max(config.warps - 4, 0)


def _lag_overhead(region: Region, row_bytes: int, lag_bytes: int, piece_bytes: int) -> float:
    """Too short a lag waits for blocks that are still running; too long a one finds its piece evicted."""
    evicted = max((row_bytes + lag_bytes) / (region.target.l2_bytes * 0.25) - 1, 0)
    waits = max(1 - (row_bytes / 2 + lag_bytes) / _BEST_LAG_BYTES, 0)
    return (
        0.04 + 0.3 * min(evicted, 2) + 0.2 * waits + 0.02 * lag_bytes / _BEST_LAG_BYTES + 8 * row_bytes / piece_bytes**2
    )
