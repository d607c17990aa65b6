"""The window schedule: the pointwise nest, with each lane sliding over a run of neighbours.

The windows of a run overlap, and equal operations are emitted once, so each element is loaded once a run and
stays in registers. Only the halo is read again.
"""

from __future__ import annotations

import math

from dnnc.ir import expr
from dnnc.ir.expr import Index
from dnnc.lowering.kernel import Kernel
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import cost, patch, pointwise
from dnnc.lowering.schedules.config import Config, Estimates


def applies(region: Region) -> bool:
    return not region.sliding.isdisjoint(region.kept) or patch.applies(region)


def build(region: Region, config: Config) -> list[Kernel]:
    return patch.build(region, config) if isinstance(config, patch.Patch) else pointwise.build(region, config)


def configs(region: Region) -> Estimates:
    return patch.configs(region) if patch.applies(region) else _runs(region)


def _runs(region: Region) -> Estimates:
    yield from pointwise.tilings(region, "window", pointwise.unrolled(region, {}), _overhead(region, None, 1))
    for axis in (axis for axis in region.kept if axis in region.sliding):
        # Along the fastest axis a run must be a vector, or neighbouring lanes would not be neighbours in memory.
        runs = pointwise.vector_runs(region, axis) if axis == region.kept[-1] else [2, 4, 6, 8, 12, 16]
        for run in runs:
            if run <= region.most([axis]) and run * (region.ops + _window(region)) <= pointwise.MOST_UNROLLED_OPS // 4:
                unroll = pointwise.unrolled(region, {axis: run})
                yield from pointwise.tilings(region, "window", unroll, _overhead(region, axis, run))


def _window(region: Region, along: Index | None = None) -> int:
    """The most elements that one result reads of a source; or just their span along one axis."""
    spans = []
    for read in region.group.reads:
        dims = [axes for i in read.at if (axes := expr.indices(i)) and along in (None, *axes)]
        spans.append(math.prod(1 + sum(int(w.extent) - 1 for w in axes if w in region.group.windows) for axes in dims))
    return max(spans)


def _overhead(region: Region, axis: Index | None, run: int) -> float:
    """The halo costs instructions rather than memory traffic, so it hurts narrow types most."""
    itemsize = max(access.buffer.dtype.itemsize for access in region.major)
    if axis is None:
        return 0.4 * _window(region) / itemsize
    span = _window(region, axis)
    loads = _window(region) / span * (run + span - 1) / run
    return 0.4 * loads / itemsize + cost.padding(region.most([axis]), run) - 1 + 0.012 * run * itemsize / 2
