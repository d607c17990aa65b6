"""Finds a region's fastest config. Workers compile the next candidates while the GPU times the last ones."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from dnnc.errors import Error
from dnnc.lowering.schedules import Config, estimates
from dnnc.runtime.compiler import Binary
from dnnc.runtime.stages import Launch, lower
from dnnc.tuning.bench import Bench
from dnnc.tuning.guide import Guide
from dnnc.tuning.measure import medians_of_rounds
from dnnc.tuning.workers import Workers

_LOSING = 1.15
"""A candidate that takes so many times the best time is dropped after one timing."""
_FINALISTS = 8
_ROUNDS, _RUNS = 3, 7
_NOISE = 0.003


@dataclass(frozen=True)
class Limits:
    """For one region."""

    candidates: float = 320
    seconds: float = 7.5


@dataclass(frozen=True)
class Outcome:
    """What tuning one region found. Times are in microseconds."""

    name: str
    config: Config
    before: float
    after: float
    bytes: int
    timings: dict[Config, float]
    """Of every candidate that was right."""

    def share(self, bandwidth: float) -> float:
        """Of the roofline, for so many bytes a microsecond."""
        return self.bytes / bandwidth / self.after


def search(
    bench: Bench, default: Config, workers: Workers, limits: Limits, on_progress: Callable[[int, int], None]
) -> Outcome:
    """The `default` is the untuned choice, and the reference for the others' results."""
    deadline, timer = time.monotonic() + limits.seconds, bench.timer
    guide = Guide(estimates(bench.region), default)
    total = int(min(len(guide.untried), limits.candidates))
    arrivals = _Arrivals(bench, guide, workers, total)
    runs = {default: bench.runner(lower(bench.region, default))}
    bench.is_right(runs[default])
    guide.record(default, timer.microseconds(runs[default], _RUNS))
    for done, (config, run) in enumerate(arrivals.until(deadline), 1):
        on_progress(done, total)
        if run and bench.is_right(run):
            if (microseconds := timer.microseconds(run, 1)) < _LOSING * min(guide.timings.values()):
                runs[config], microseconds = run, timer.microseconds(run, _RUNS)
            guide.record(config, microseconds)
    finalists = dict.fromkeys([default, *sorted(runs, key=guide.timings.__getitem__)[:_FINALISTS]])
    finals = medians_of_rounds(partial(timer.microseconds, runs=_RUNS), {x: runs[x] for x in finalists}, _ROUNDS)
    best = min(finals, key=lambda config: finals[config] * (1 if config == default else 1 + _NOISE))
    return Outcome(bench.region.name, best, finals[default], finals[best], bench.bytes, guide.timings | finals)


class _Arrivals:
    """Keeps every worker busy with the guide's next choice, until so many were asked for."""

    def __init__(self, bench: Bench, guide: Guide, workers: Workers, total: int) -> None:
        self._bench, self._guide, self._workers, self._unasked, self._awaited = bench, guide, workers, total, 0
        self._compiled: queue.SimpleQueue[tuple[Config, Sequence[Launch], list[Binary] | BaseException]]
        self._compiled = queue.SimpleQueue()
        self._ask()

    def until(self, deadline: float) -> Iterator[tuple[Config, Callable[[], object] | None]]:
        """Each with how to run it, unless it failed to compile or does not fit on the GPU."""
        with contextlib.suppress(queue.Empty):
            while self._awaited and (left := deadline - time.monotonic()) > 0:
                config, launches, binaries = self._compiled.get(timeout=min(left, threading.TIMEOUT_MAX))
                self._awaited, run = self._awaited - 1, None
                with contextlib.suppress(Error):
                    run = None if isinstance(binaries, BaseException) else self._bench.runner(launches, binaries)
                yield config, run
                self._ask()
        if self._awaited:
            self._workers.stop()

    def _ask(self) -> None:
        while self._unasked and self._awaited < self._workers.count:
            config = self._guide.next()
            launches = lower(self._bench.region, config)
            self._workers.compile([x.kernel for x in launches], partial(self._arrive, config, launches))
            self._unasked, self._awaited = self._unasked - 1, self._awaited + 1

    def _arrive(self, config: Config, launches: Sequence[Launch], binaries: list[Binary] | BaseException) -> None:
        self._compiled.put((config, launches, binaries))
