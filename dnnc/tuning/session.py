"""Which config a kernel gets: a stored winner, the result of a search while tuning is on, or else a guess."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from dnnc.display import print_table, progress
from dnnc.errors import Error
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import Config, ranked_configs
from dnnc.runtime.devices import target_of
from dnnc.runtime.stages import Sizes
from dnnc.tuning import report, search, store, table
from dnnc.tuning.bench import Bench
from dnnc.tuning.measure import require_gpu
from dnnc.tuning.workers import Workers
from dnnc.verbose import log, silenced


class Untuned:
    """A chooser that times nothing. Plans are cached by chooser, so under a new one calls read the store again."""

    def __init__(self) -> None:
        self.missing: set[str] = set()
        """The fingerprints of the regions that were left without a winner."""

    def winner(self, region: Region, sizes: Sizes, device: torch.device) -> Config | None:
        if stored := device.type != "cpu" and store.find(region):
            log("winner", f"for @{region.name}: {stored}")
        return stored or self.on_miss(region, sizes, device)

    def guess(self, region: Region) -> Config:
        return table.find(region) or ranked_configs(region)[0]

    def on_miss(self, region: Region, sizes: Sizes, device: torch.device) -> Config | None:
        if device.type == "cuda":
            self.missing.add(region.fingerprint)
        return None


class Tuner(Untuned):
    limits = search.Limits()

    def __init__(self, budget: float, on_progress: report.OnProgress, workers: Workers) -> None:
        super().__init__()
        self.deadline, self.on_progress, self.workers = time.monotonic() + budget, on_progress, workers
        self.outcomes: list[search.Outcome] = []
        self._lock = threading.Lock()

    def on_miss(self, region: Region, sizes: Sizes, device: torch.device) -> Config | None:
        with self._lock:  # two searches at once would spoil each other's times
            left = self.deadline - time.monotonic()
            if device.type != "cuda" or left <= 0 or torch.cuda.is_current_stream_capturing():
                return super().on_miss(region, sizes, device)
            outcome = self._search(region, sizes, device, default := self.guess(region), left)
        if outcome is None or (outcome.config == default and time.monotonic() > self.deadline):
            return super().on_miss(region, sizes, device)  # storing it would keep a later run from looking further
        log("tuned", f"@{region.name}: {outcome.config}; {outcome.before:.1f} to {outcome.after:.1f} us")
        store.save(region, outcome.config, outcome.after)
        self.outcomes.append(outcome)
        return outcome.config

    def _search(
        self, region: Region, sizes: Sizes, device: torch.device, default: Config, seconds: float
    ) -> search.Outcome | None:
        """None if there is no room for it. The call itself needs no scratch data, so it may still fit."""
        limits = replace(self.limits, seconds=min(self.limits.seconds, seconds))
        try:
            with silenced():  # printing would count towards the candidates' times
                bench, on_progress = Bench(region, sizes, device), partial(self.on_progress, region.name)
                return search.search(bench, default, self.workers, limits, on_progress)
        except torch.OutOfMemoryError:
            warnings.warn(f"dnnc leaves {region.name!r} untuned: the GPU has no memory for a search", stacklevel=1)
            return None


chooser = Untuned()
"""For the whole process, since autograd runs backward passes in threads of its own."""


@contextlib.contextmanager
def tune(budget: float = math.inf, on_progress: report.OnProgress | None = None) -> Iterator[list[search.Outcome]]:
    """Tunes each kernel that is called inside and has no stored winner, until `budget` seconds have passed.

    Gives a list that fills with what was found. `on_progress` gets a name, and the candidates done and in all.
    Without it, a terminal shows the progress, and at the end a table.
    """
    global chooser
    device = require_gpu("tuning")
    if not isinstance(budget, int | float) or not budget > 0:
        raise Error(f"the budget must be a positive number of seconds, not {budget!r}")
    is_shown = on_progress is None and sys.stderr.isatty()
    with Workers() as workers, (bar := progress()) if is_shown else contextlib.nullcontext():
        tuner = Tuner(budget, report.showing(bar) if is_shown else on_progress or (lambda *_: None), workers)
        outer, chooser = chooser, tuner
        try:
            yield tuner.outcomes
        finally:
            chooser = outer if isinstance(outer, Tuner) else Untuned()
    if is_shown and tuner.outcomes:
        rows = (report.row(found, target_of(device).bytes_per_us) for found in tuner.outcomes)
        print_table(report.HEADERS, rows, stderr=True)
