"""Times the tuner, and what it gains, on programs of seeded sizes. Exits 1 if a target is missed.

The first of each kind is also searched exhaustively. All caches start empty.
"""

import argparse
import itertools
import math
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from drawn import KINDS, programs

import dnnc
from dnnc.cli.options import Problem
from dnnc.tuning import search, session, store, table
from dnnc.tuning.measure import Timer, medians_of_rounds, require_gpu

SECONDS_TARGET, EXHAUSTIVE_MARGIN, UNTUNED_MARGIN = 10, 1.03, 1.15
ROUNDS = 5


def prepared(module, tensors):
    """A call that keeps its kernels, whatever is stored later."""
    call, _ = dnnc.compile(module).prepare(tensors, ())
    assert not any(table.find(stage.region) for stage in call.plan.stages), "this size is in the shipped table"
    return partial(call.run, tensors)


def tuned(module, tensors, limits):
    """The call, what the search found for each kernel, and its seconds a kernel."""
    store.clear()
    start = time.perf_counter()
    with dnnc.tune() as outcomes:
        session.chooser.limits = limits
        call = prepared(module, tensors)
    return call, outcomes, (time.perf_counter() - start) / len(outcomes)


def measure(module, device, is_exhaustive):
    tensors, calls, row = Problem(Path(), dnnc.compile(module), {}).random_inputs(device), {}, {}
    calls["tuned"], (found, *_), row["seconds"] = tuned(module, tensors, search.Limits())
    row["tried"], row["schedule"] = len(found.timings), found.config.schedule
    if is_exhaustive:
        calls["exhaustive"], (found, *_), _ = tuned(module, tensors, search.Limits(math.inf, math.inf))
        row["space"] = len(found.timings)
    store.clear()
    session.chooser = session.Untuned()
    calls["untuned"], timer = prepared(module, tensors), Timer(device)
    return row | medians_of_rounds(partial(timer.microseconds, runs=11), calls, ROUNDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", type=int, default=30)
    options = parser.parse_args()
    device, rows = require_gpu("this benchmark"), {}
    print("| program | schedule | untuned | tuned | seconds | configs | exhaustive | configs |")
    print("| --- | --- |" + " ---: |" * 6)
    with tempfile.TemporaryDirectory() as os.environ["DNNC_CACHE_DIR"]:
        os.environ["TRITON_CACHE_DIR"] = os.environ["DNNC_CACHE_DIR"]
        for title, module in itertools.islice(programs(options.seed), options.programs):
            rows[title] = row = measure(module, device, is_exhaustive=len(rows) < len(KINDS))
            cells = "{schedule} | {untuned:.1f} | {tuned:.1f} | {seconds:.1f} | {tried}".format(**row)
            rest = "{exhaustive:.1f} | {space}".format(**row) if "space" in row else " | "
            print(f"| {title} | {cells} | {rest} |", flush=True)
    slowest = max(row["seconds"] for row in rows.values())
    behind = max(row["tuned"] / row["exhaustive"] for row in rows.values() if "space" in row)
    untuned = statistics.geometric_mean(row["untuned"] / row["tuned"] for row in rows.values())
    print(f"\ntuning takes at most {slowest:.1f} s a kernel; the target is {SECONDS_TARGET}")
    print(f"tuned takes at most {behind:.3f}x the exhaustive search's time; the target is {EXHAUSTIVE_MARGIN}")
    print(f"untuned takes {untuned:.3f}x tuned, as a geometric mean; the target is {UNTUNED_MARGIN}")
    sys.exit(int(slowest > SECONDS_TARGET or behind > EXHAUSTIVE_MARGIN or untuned > UNTUNED_MARGIN))


if __name__ == "__main__":
    main()
