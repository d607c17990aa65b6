"""`dnnc bench`"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from dnnc.cli import options, sources
from dnnc.cli.options import Problem
from dnnc.cli.roofline import RooflineChart
from dnnc.display import print_json, print_table, progress, track
from dnnc.runtime.devices import target_of
from dnnc.tuning.measure import Timer, require_gpu


def bench(
    files: options.Sources,
    func: options.Func = None,
    dim: options.Dims = None,
    driver: options.Driver = None,
    plot: Annotated[Path | None, typer.Option(help="Save a roofline chart, as .png, .svg or .pdf.")] = None,
    json: options.Json = False,
) -> None:
    """Time functions on this GPU. The roofline is each input read and each result written once, at a copy's speed."""
    with sources.problems(files, func, dim, driver) as problems:
        chart = None if plot is None else RooflineChart(plot)
        _bench(problems, require_gpu("dnnc bench"), chart, json)


def _bench(problems: Sequence[Problem], device: torch.device, chart: RooflineChart | None, json: bool) -> None:
    timer = Timer(device)
    bandwidth, records, rows = timer.copy_bandwidth(), [], []
    with progress() as bar:
        for problem in track(bar, problems):
            call = problem.call(tensors := problem.random_inputs(device), device)
            results = call()
            moved = sum(tensor.nbytes for tensor in (*problem.compiled.with_bound(tensors), *results))
            time, kernels = timer.microseconds(call), [kernel.name for kernel in problem.compiled.kernels]
            share = moved / bandwidth / time
            records.append(
                problem.describe() | {"kernels": kernels, "microseconds": time, "bytes": moved, "roofline": share}
            )
            rows.append([problem, len(kernels), f"{time:.1f}", f"{moved / time / 1e3:.0f}", f"{share:.0%}"])
    if json:
        print_json(records)
    else:
        print_table(["function", "kernels", "µs", "GB/s", "of the roofline"], rows)
    if chart is not None:
        chart.save(target_of(device).name, bandwidth, records)
