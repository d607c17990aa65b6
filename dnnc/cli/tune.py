"""`dnnc tune`"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Annotated

import torch
import typer

from dnnc.cli import display, options
from dnnc.cli.options import Problem
from dnnc.tuning import session
from dnnc.tuning.measure import Timer, require_gpu
from dnnc.tuning.store import store_path


def tune_files(
    files: options.Files,
    func: options.Func = None,
    dim: options.Dims = None,
    budget: Annotated[float | None, typer.Option(help="Seconds, after which no more configs are tried.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Time nothing; exit 1 if a kernel has no stored winner.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Find the fastest config of each kernel on this GPU, and store it for later calls."""
    problems = list(options.problems(files, func, dim))
    device = require_gpu("dnnc tune")
    if check:
        _check(problems, device, json)
    else:
        _tune(problems, device, math.inf if budget is None else budget, json)


def _tune(problems: Sequence[Problem], device: torch.device, budget: float, json: bool) -> None:
    bandwidth, records = Timer(device).copy_bandwidth(), []
    rows: list[list[object]] = []
    with display.progress() as bar:
        task = bar.add_task("configs")

        def report(_: str, done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)

        with session.tune(budget, report) as outcomes:
            for problem in display.track(bar, problems):
                problem.compiled(*problem.random_inputs(device))
                for found in outcomes[len(rows) :]:
                    share = found.bytes / bandwidth / found.after
                    figures = {
                        "kernel": found.name,
                        "config": str(found.config),
                        "before": found.before,
                        "after": found.after,
                        "roofline": share,
                    }
                    records.append(problem.describe() | figures)
                    times = f"{found.before:.1f}", f"{found.after:.1f}"
                    rows.append([problem, found.name, found.config, *times, f"{share:.0%}"])
            skipped = session.chooser.missing
    if json:
        display.print_json(records)
    elif rows:
        display.print_table(["function", "kernel", "config", "µs before", "µs after", "of the roofline"], rows)
    left = f"the budget left {len(skipped)} untuned" if skipped else "every kernel has a winner"
    print(f"tuned {len(rows)} kernel(s); {left}; the store is {store_path()}", file=sys.stderr)


def _check(problems: Sequence[Problem], device: torch.device, json: bool) -> None:
    records = []
    for problem in problems:
        session.chooser = chooser = session.Untuned()
        problem.compiled(*problem.random_inputs(device))
        records.append(problem.describe() | {"missing": len(chooser.missing)})
    if json:
        display.print_json(records)
    else:
        display.print_table(
            ["function", "kernels with no winner"], zip(problems, (r["missing"] for r in records), strict=True)
        )
    if any(record["missing"] for record in records):
        raise typer.Exit(1)
