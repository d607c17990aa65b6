"""Says which config to try next."""

from __future__ import annotations

from collections.abc import Mapping

from dnnc.lowering.schedules import Config


class Guide:
    def __init__(self, estimates: Mapping[Config, float], default: Config) -> None:
        self.untried = [config for config in estimates if config != default]
        self.timings: dict[Config, float] = {}

    def next(self) -> Config:
        return self.untried.pop(0)
