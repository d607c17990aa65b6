"""Says which config to try next: the cost model's favourite, once it is corrected by the timings so far.

The logarithm of the time is a Gaussian process around that of the estimate, so configs that are alike err alike. The
next is the one that may well be the fastest, by being either promising or unlike all that were tried.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import astuple

import numpy as np

from dnnc.lowering.schedules import Config

_TRUST = 0.2
"""How much of a difference in the estimates shows in the times."""
_SPREAD, _NOISE = 0.3, 0.03
"""Of the logarithms, around the estimates and between two timings."""
_REACH = 10.0
"""The distance, in doublings, over which configs are alike."""
_OPTIMISM = 2.5
_SLOWEST = 2.0
"""How much slower than this a loser is says little about the winners."""


class Guide:
    def __init__(self, estimates: Mapping[Config, float], default: Config) -> None:
        self.untried = [config for config in estimates if config != default]
        self.timings: dict[Config, float] = {}
        known = [config for config, time in estimates.items() if math.isfinite(time)]
        self._places = {config: place for place, config in enumerate(known)}
        self._asked = [self._places[default]] if default in self._places else []
        self._prior = _TRUST * np.log([estimates[config] / estimates[known[0]] for config in known])
        rows = [_features(config) for config in known]
        self._features = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
        self._schedules = np.array([config.schedule for config in known])
        self._likeness: list[np.ndarray] = []

    def next(self) -> Config:
        """Those that the model cannot estimate go first."""
        config = next((x for x in self.untried if x not in self._places), None) or self._most_hopeful()
        self.untried.remove(config)
        self._asked += [self._places[config]] if config in self._places else []
        return config

    def _most_hopeful(self) -> Config:
        for place in self._asked[len(self._likeness) :]:
            distances = np.abs(self._features - self._features[place]).sum(1)
            self._likeness.append(np.exp(-distances / _REACH) * (self._schedules == self._schedules[place]))
        if not self._asked:
            return self.untried[0]
        asked, likeness = np.array(self._asked), np.array(self._likeness)
        among = likeness[:, asked] + (_NOISE / _SPREAD) ** 2 * np.eye(len(asked))
        # One that is still compiling makes its neighbours less of a novelty, though it has no time yet.
        doubt = np.sqrt(np.maximum(1 - (likeness * np.linalg.solve(among, likeness)).sum(0), 0))
        hope = self._prior - _OPTIMISM * _SPREAD * doubt
        times = {self._places[x]: time for x, time in self.timings.items() if x in self._places}
        if timed := [at for at, place in enumerate(self._asked) if place in times]:
            logs = np.log([times[place] for place in asked[timed]])
            errors = np.minimum(logs, logs.min() + math.log(_SLOWEST)) - np.minimum(
                self._prior[asked[timed]], math.log(_SLOWEST)
            )
            hope += np.linalg.solve(among[np.ix_(timed, timed)], errors - errors.mean()) @ likeness[timed]
        return min(self.untried, key=lambda config: hope[self._places[config]])


def _features(config: Config) -> list[float]:
    """Logarithms of its numbers, and of what each thread gets of the tile. A flag counts as a few doublings."""
    _, _, lanes, unroll, *others = astuple(config)
    numbers = [
        config.warps,
        math.prod(lanes) * math.prod(unroll) / config.warps,
        *(sum(x) + len(x) if isinstance(x, tuple) else x for x in others),
    ]
    return [2.0 * x if isinstance(x, bool) else math.log2(max(x, 0.25)) for x in [*numbers, *lanes, *unroll]]
