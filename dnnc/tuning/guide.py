"""Says which config to try next: the cost model's favourite, once it is corrected by the timings so far.

The logarithm of the time is a Gaussian process around that of the estimate, so configs that are alike err alike. The
next is the one that may well be the fastest, by being either promising or unlike all that were tried.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from dnnc.lowering.schedules import Config

_TRUST = 0.1
"""How much of a difference in the estimates shows in the times."""
_SPREAD, _NOISE = 0.3, 0.03
"""Of the logarithms, around the estimates and between two timings."""
_REACH = 10.0
"""The distance, in doublings, over which configs are alike."""
_OPTIMISM = 2.0
_SLOWEST = 2.0
"""How much slower than this a loser is says little about the winners."""


class Guide:
    def __init__(self, estimates: Mapping[Config, float], default: Config) -> None:
        self.untried = [config for config in estimates if config != default]
        self.timings: dict[Config, float] = {}
        known = [config for config, time in estimates.items() if math.isfinite(time)]
        self._places = {config: place for place, config in enumerate(known)}
        self._prior = _TRUST * np.log([estimates[config] / estimates[known[0]] for config in known])
        # One that is still compiling makes its neighbours less of a novelty, though it has no time yet.
        self._asked, self._timed = _Process(known), _Process(known)
        self._ask(default)

    def next(self) -> Config:
        """Those that the model cannot estimate go first."""
        hopes = self._prior + self._timed.mean - _OPTIMISM * np.sqrt(self._asked.variance.clip(0))
        config = min(self.untried, key=lambda x: hopes[self._places[x]] if x in self._places else -math.inf)
        self.untried.remove(config)
        self._ask(config)
        return config

    def record(self, config: Config, time: float) -> None:
        self.timings[config] = time
        if (place := self._places.get(config)) is not None:
            first, bounded = next(iter(self.timings.values())), min(time, _SLOWEST * min(self.timings.values()))
            self._timed.observe(place, math.log(bounded / first) - self._prior[place])

    def _ask(self, config: Config) -> None:
        if config in self._places:
            self._asked.observe(self._places[config], 0)


class _Process:
    """A Gaussian process over the configs, updated one observation at a time."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self._features = np.array(list(itertools.zip_longest(*map(_features, configs), fillvalue=0)))
        self._schedules = np.array([config.schedule for config in configs])
        self._factors = np.zeros((0, len(configs)))
        self.mean, self.variance = np.zeros(len(configs)), np.full(len(configs), 2 * _SPREAD**2)

    def observe(self, place: int, value: float) -> None:
        distances = np.abs(self._features - self._features[:, [place]]).sum(0)
        # Half of the variance is an offset that all configs share.
        prior = _SPREAD**2 * (1 + np.exp(-distances / _REACH) * (self._schedules == self._schedules[place]))
        # Unlike `@`, this starts no threads, which would fight the workers for their cores.
        covariance = prior - np.einsum("i,ij", self._factors[:, place], self._factors)
        deviation = math.sqrt(covariance[place] + _NOISE**2)
        self._factors = np.vstack([self._factors, factor := covariance / deviation])
        self.mean = self.mean + factor * (value - self.mean[place]) / deviation
        self.variance = self.variance - factor**2


def _features(config: Config) -> list[float]:
    """Logarithms of its numbers, and of what each warp gets of the tile. A flag counts as two doublings."""
    _, warps, lanes, unroll, *others = vars(config).values()
    choices = (sum(x) + len(x) if isinstance(x, tuple) else x for x in others)
    numbers = [warps, math.prod(lanes + unroll) / max(warps, 1), *choices, *lanes, *unroll]
    return [2.0 * x if isinstance(x, bool) else math.log2(max(x, 0.25)) for x in numbers]
