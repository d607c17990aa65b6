"""The schedules. Each lists its legal configs with their estimated times, and builds the loop nest for one."""

from __future__ import annotations

import itertools
import math

from dnnc.lowering.kernel import Kernel
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import (
    blend,
    column,
    contraction,
    crossed,
    cut,
    pointwise,
    recurrence,
    reduction,
    relaid,
    row,
    staged,
    taps,
    window,
)
from dnnc.lowering.schedules.config import Config
from dnnc.lowering.schedules.recurrence import in_order, parallel_scan
from dnnc.lowering.target import Buffer
from dnnc.passes.garbage import collecting_later

__all__ = ["Config", "build", "compromise", "estimates", "parts", "ranked_configs", "writes_in_place"]

_BUILDERS = {
    "pointwise": pointwise.build,
    "window": window.build,
    "row": reduction.build,
    "staged": staged.build,
    "column": reduction.build,
    "blend": blend.build,
    "crossed": crossed.build,
    "taps": taps.build,
    "contraction": contraction.build,
    "recurrence": in_order.build,
    "parallel_scan": parallel_scan.build,
}


@collecting_later()
def estimates(region: Region) -> dict[Config, float]:
    """Every legal config with its time, the most promising first. The shape of the computation picks the schedule."""
    if region.recurrence:
        own = recurrence.configs(region)
    elif region.group.sweep:
        own = blend.configs(region)
    elif region.matrix:
        own = itertools.chain(contraction.configs(region), relaid.configs(region))
    elif crossed.applies(region):
        own = crossed.configs(region)
    elif taps.applies(region):
        own = taps.configs(region)
    elif region.group.spaces:
        own = (column if reduction.lanes_are_kept(region) else row).configs(region)
    else:
        own = (window if window.applies(region) else pointwise).configs(region)
    times = dict(own) | {config: _cut_estimate(region, config) for config in cut.configs(region)}
    return dict(sorted(times.items(), key=lambda item: item[1]))


def ranked_configs(region: Region) -> list[Config]:
    return list(estimates(region))


def compromise(least: Region, most: Region) -> Config:
    """A config for all the sizes between. One that is not listed at the lower end is taken to be no faster there."""
    below, above = estimates(least), estimates(most)
    return min(above, key=lambda config: above[config] * min(below.get(config, math.inf), above[config]))


@collecting_later()
def build(region: Region, config: Config) -> list[Kernel]:
    """The parts of a cut get the cost model's configs."""
    if isinstance(config, cut.Cut):
        return [kernel for part in parts(region, config) for kernel in build(part, ranked_configs(part)[0])]
    return _BUILDERS[config.schedule](region, config)


def parts(region: Region, config: cut.Cut) -> list[Region]:
    """In the order in which they run."""
    return relaid.parts(region) if isinstance(config, relaid.Relaid) else cut.parts(region, config)


def writes_in_place(region: Region, config: Config, output: Buffer, source: Buffer) -> bool:
    """Whether each element of `source` is read only by the thread that then writes that element of `output`."""
    if output.dtype.itemsize != source.dtype.itemsize:
        return False
    if region.recurrence:
        return config.schedule == "recurrence" and in_order.replaces_state(region, output, source)
    group = region.group
    offsets = {access.offset for access in region.accesses if access.buffer in (output, source)}
    spaces = {region.buffers[write.node]: group.space_of(write) for write in group.writes}
    # A value that is read once a row may be read by every block of a split row.
    is_shared = not spaces.get(output) and any(spaces.values())
    return len(offsets) == 1 and not is_shared


def _cut_estimate(region: Region, config: cut.Cut) -> float:
    """The schedules' estimates do not compare with each other, so only timing can choose any cut but that of scans."""
    return sum(map(recurrence.resident_time, cut.parts(region, config))) if region.recurrence else math.inf
