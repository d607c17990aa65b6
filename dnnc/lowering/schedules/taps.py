from __future__ import annotations

from dnnc.lowering.kernel import Kernel
from dnnc.lowering.region import Region
from dnnc.lowering.schedules.config import Config, Estimates


def applies(region: Region) -> bool:
    return False


def configs(region: Region) -> Estimates:
    raise NotImplementedError


def build(region: Region, config: Config) -> list[Kernel]:
    raise NotImplementedError
