"""`dnnc tune`"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence, Sized
from typing import Annotated

import torch
import typer

from dnnc.cli import options, sources
from dnnc.cli.options import Problem
from dnnc.display import print_json, print_table, progress, track
from dnnc.tuning import report, session
from dnnc.tuning.measure import Timer, require_gpu
from dnnc.tuning.store import store_path


def tune_files(
    files: options.Sources,
    func: options.Func = None,
    dim: options.Dims = None,
    driver: options.Driver = None,
    budget: Annotated[float | None, typer.Option(help="Seconds, after which no more configs are tried.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Time nothing; exit 1 if a kernel has no stored winner.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Find the fastest config of each kernel on this GPU, and store it for later calls."""
    with sources.problems(files, func, dim, driver) as problems:
        device = require_gpu("dnnc tune")
        if check:
            _check(problems, device, json)
        else:
            _tune(problems, device, math.inf if budget is None else budget, json)


def _tune(problems: Sequence[Problem], device: torch.device, budget: float, json: bool) -> None:
    bandwidth, records = Timer(device).copy_bandwidth(), []
    rows: list[list[object]] = []
    with progress() as bar, session.tune(budget, report.showing(bar)) as outcomes, _interruptible(outcomes):
        for problem in track(bar, problems):
            problem.call(problem.random_inputs(device), device)()
            for found in outcomes[len(rows) :]:
                times = {"before": found.before, "after": found.after, "roofline": found.share(bandwidth)}
                records.append(problem.describe() | {"kernel": found.name, "config": str(found.config)} | times)
                rows.append([problem, *report.row(found, bandwidth)])
        skipped = session.chooser.missing
    if json:
        print_json(records)
    elif rows:
        print_table(["function", *report.HEADERS], rows)
    left = f"the budget or the memory left {len(skipped)} untuned" if skipped else "every kernel has a winner"
    print(f"tuned {len(rows)} kernel(s); {left}; the store is {store_path()}", file=sys.stderr)


@contextlib.contextmanager
def _interruptible(outcomes: Sized) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        kept = f"{len(outcomes)} new winner(s) are in {store_path()}"
        print(f"interrupted: {kept}, and the same command goes on from there", file=sys.stderr)
        raise typer.Exit(130) from None


def _check(problems: Sequence[Problem], device: torch.device, json: bool) -> None:
    records = []
    for problem in problems:
        session.chooser = chooser = session.Untuned()
        problem.call(problem.random_inputs(device), device)()
        records.append(problem.describe() | {"missing": len(chooser.missing)})
    if json:
        print_json(records)
    else:
        print_table(["function", "kernels with no winner"], zip(problems, (r["missing"] for r in records), strict=True))
    if any(record["missing"] for record in records):
        raise typer.Exit(1)
