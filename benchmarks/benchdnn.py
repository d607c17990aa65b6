"""How many of the problems in benchdnn's `test_*` files compile, and whether a sample passes `dnnc run --check`.

The folder is benchdnn's `tests/benchdnn/inputs`, or a part of it: a folder for each driver.

A problem compiles if `dnnc compile` gives its kernels' Triton source: it is translated, expanded, fused, scheduled
and printed, for sm_90. `--stage ptx` goes on through Triton and its assembler. On a GPU, the checked
sample does that in any case. Problems with the same function and strides are compiled once.
"""

import argparse
import gc
import itertools
import math
import multiprocessing
import os
import random
import re
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import dnnc
from dnnc.api.loading import read_text
from dnnc.cli.emit import Stage, stage_text
from dnnc.cli.run import run_once
from dnnc.cli.sources import replayed
from dnnc.display import print_table
from dnnc.frontends import benchdnn
from dnnc.lowering.target import Target
from dnnc.runtime.devices import default_device
from dnnc.tuning import session

PASSED, INVALID = "", "invalid, and skipped by benchdnn too: "


class Remembering(session.Untuned):
    """Most of a problem's groups are also in its neighbours, and ranking their configs is much of the work."""

    def __init__(self):
        super().__init__()
        self.guesses = {}

    def guess(self, region):
        if (key := (region.fingerprint, region.target)) not in self.guesses:
            self.guesses[key] = super().guess(region)
        return self.guesses[key]


def cause_of(error):
    if isinstance(error, dnnc.Error):
        return INVALID * isinstance(error, benchdnn.Invalid) + error.message
    return f"crash: {type(error).__name__}: {str(error).strip()[-120:]}"


def identity(problem):
    """What decides its kernels, or else why it has none."""
    try:
        draft = benchdnn.translate(problem)
    except Exception as error:
        return None, cause_of(error)
    return repr((draft.text, draft.dims, draft.strides, draft.overwrites)), PASSED


def compiles(stage, problem):
    try:
        stage_text(replayed(problem), stage, Target(), is_local=False)
    except Exception as error:
        return cause_of(error)
    return PASSED


def checks(seed, problem):
    try:
        ours, device = replayed(problem), default_device()
        results = run_once(ours, ours.random_inputs(device, seed), device, check=True)["results"]
        missed = (x for x in results if not x["passed"])
        cause = ", ".join(f"{x['name']} is off by {float(x['error']):.3g} tolerances" for x in missed)
    except Exception as error:
        cause = cause_of(error)
    if cause:  # at once, in case the run is cut short
        print(f"failed: {problem}: {cause}", file=sys.stderr, flush=True)
    return cause


def elements(problem):
    return max(math.prod(map(int, x.shape)) for x in replayed(problem).stored_inputs())


def report(title, problems, causes):
    """By driver, and then the rest by cause."""
    drivers, failures = defaultdict(Counter), defaultdict(list)
    for problem, cause in zip(problems, causes, strict=True):
        for name in (problem.driver, "all"):
            drivers[name].update(total=1, invalid=int(cause.startswith(INVALID)), passed=int(cause == PASSED))
        failures[re.sub(r"by \S+ tolerances", "by more than allowed", cause)].append((problem, cause))
    rows = [
        [name, *n.values(), f"{n['passed'] / max(n['total'] - n['invalid'], 1):.1%}", f"{n['passed'] / n['total']:.1%}"]
        for name, n in sorted(drivers.items(), key=lambda item: item[0] == "all")
    ]
    print_table(["driver", "problems", "invalid", title, "of the valid", "of all"], rows)
    failures.pop(PASSED, None)
    for cause, found in sorted(failures.items(), key=lambda item: -len(item[1])):
        print(f"{len(found):6}  {cause}")
        for problem, own in found[: 1 if cause.startswith(INVALID) else 10]:
            print(f"        {problem}" + f": {own}" * (own != cause))
    sys.stdout.flush()
    return drivers["all"]["passed"] / max(drivers["all"]["total"] - drivers["all"]["invalid"], 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--files", default="*/test_*", help="a pattern within the folder")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--stage", type=Stage, choices=[Stage.fused, Stage.triton, Stage.ptx], default=Stage.triton)
    parser.add_argument("--compile", type=int, metavar="N", help="compile a sample of N, not all; 0 for none")
    parser.add_argument("--check", type=int, default=300, metavar="N", help="check a sample of N of the valid ones")
    parser.add_argument("--evenly", action="store_true", help="sample as many of each driver, so that none dominates")
    parser.add_argument("--most-elements", type=float, default=math.inf, help="check none with a larger input")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()

    files = sorted(given.folder.glob(given.files))
    problems = [x for file in files for x in benchdnn.read_batch(read_text(file), file, file.parent.name).problems]
    if not problems:
        parser.error(f"{given.folder / given.files} has no problems")
    order = random.Random(given.seed).sample(range(len(problems)), len(problems))
    if given.evenly:
        turns = defaultdict(itertools.count)
        order.sort(key=lambda at: next(turns[problems[at].driver]))
    keys, causes = map(list, zip(*map(identity, problems), strict=True))
    print(f"{len(problems)} problems in {len(files)} files, with {len(set(keys) - {None})} distinct functions\n")

    # The workers are forked before anything here touches the GPU.
    torch.set_num_threads(1)
    gc.freeze()
    session.chooser = Remembering()
    is_met, start = True, time.perf_counter()
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("fork")) as pool:
        if chosen := order[: given.compile]:
            distinct = {keys[at]: problems[at] for at in chosen if keys[at]}
            found = dict(zip(distinct, pool.map(partial(compiles, given.stage), distinct.values()), strict=True))
            outcomes = [found.get(keys[at], causes[at]) for at in chosen]
            is_met &= report(f"reach {given.stage}", [problems[at] for at in chosen], outcomes) >= 0.95
            print(f"{time.perf_counter() - start:.0f} s\n", flush=True)
        valid = (problems[at] for at in order if not causes[at].startswith(INVALID))
        small = (
            x for x in valid if given.most_elements == math.inf or identity(x)[1] or elements(x) <= given.most_elements
        )
        if sample := list(itertools.islice(small, given.check)):
            is_met &= report("pass --check", sample, list(pool.map(partial(checks, given.seed), sample))) == 1
            print(f"{time.perf_counter() - start:.0f} s")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
