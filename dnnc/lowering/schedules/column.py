"""The column schedule: memory runs along a kept axis, so lanes do too, and the reduced axes are walked across."""

from __future__ import annotations

import itertools

from dnnc.lowering.region import Region
from dnnc.lowering.schedules import cost, phasing
from dnnc.lowering.schedules.config import Config, Estimates
from dnnc.lowering.schedules.reducing import Rows


def configs(region: Region) -> Estimates:
    yield from phasing.configs(region)
    rows = Rows(region)
    width = cost.vector_width(region, region.leader, region.kept[-1])

    def estimate(config: Config) -> tuple[Config, float]:
        # Threads go along memory first. Those left over spread down the column, across warps if a row fills one.
        along_memory = min(max(config.lanes[0] // width, 1), config.threads)
        down_column = min(config.threads // along_memory, config.lanes[1])
        crosses_warps = down_column > 1 and along_memory * down_column > 32
        return rows.estimate(config, down_column, crosses_warps and rows.writes_rows)

    for (lanes, unroll), warps in itertools.product(rows.whole_rows(), (2, 4, 8, 16)):
        for count in rows.row_counts(lanes, unroll, warps, (4, 96)):
            yield estimate(Config("column", warps, (count, lanes), (unroll,)))

    for lanes, unroll, warps in itertools.product((1, 4, 16, 64, 256, 1024), (1, 4, 8), (2, 4, 8)):
        for count in rows.row_counts(lanes, 1, warps, (4, 16)) if lanes * unroll < rows.length else ():
            yield from map(estimate, rows.splits(Config("column", warps, (count, lanes), (unroll,))))
