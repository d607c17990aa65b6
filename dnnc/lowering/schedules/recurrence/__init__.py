"""The recurrence schedule, in three forms: resident, tiled, and parallel over time."""

from __future__ import annotations

import math

from dnnc.lowering.region import Region
from dnnc.lowering.schedules.config import Estimates
from dnnc.lowering.schedules.recurrence import parallel_scan, sharding, teams


def configs(region: Region) -> Estimates:
    """Only the resident form runs two scans side by side."""
    first, *others = region.group.scans
    for form in (teams,) if others else (teams, sharding):
        yield from ((config, time * region.buckets.most(first.steps)) for config, time in form.configs(region))
    yield from () if others else parallel_scan.configs(region)


def resident_time(region: Region) -> float:
    """That of the best team for a single scan."""
    step = min((time for _, time in teams.configs(region)), default=math.inf)
    return step * region.buckets.most(region.group.scans[0].steps)
