"""`dnnc run`"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from dnnc.api.arguments import bind_dims
from dnnc.api.reference import errors_against_float64
from dnnc.cli import options, sources, tensor_files
from dnnc.cli.options import Problem
from dnnc.display import print_json, print_table, progress, track
from dnnc.errors import Error, unknown
from dnnc.ir.dtypes import from_torch
from dnnc.runtime.devices import default_device
from dnnc.verbose import printable


def run(
    files: options.Sources,
    func: options.Func = None,
    dim: options.Dims = None,
    driver: options.Driver = None,
    inputs: Annotated[
        Path | None, typer.Option(help="A .npz or .safetensors file with a tensor for each parameter.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For the random inputs used without --inputs.")] = 0,
    check: Annotated[bool, typer.Option("--check", help="Compare with float64, and exit 1 on a mismatch.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the results, as .npz or .safetensors.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Compile a function and run it: on the GPU, or else in Triton's interpreter."""
    with sources.problems(files, func, dim, driver) as problems:
        if output is not None:
            tensor_files.require_format(output)
            if sources.is_read(output, [*files, *([inputs] if inputs else [])], problems):
                raise Error(f"--output would overwrite {output}, which this run reads")
            if len(problems) > 1:
                raise Error("--output saves one run, but there are several problems")
        given, device = None if inputs is None else tensor_files.read_tensors(inputs), default_device()
        records: list[tuple[Problem, dict[str, Any]]] = []
        with progress() as bar:
            for problem in track(bar, problems):
                problem, tensors = (
                    (problem, problem.random_inputs(device, seed)) if given is None else _place(problem, given, device)
                )
                records.append((problem, run_once(problem, tensors, device, check, output)))
        if json:
            print_json([record for _, record in records])
        else:
            for problem, record in records:
                _print(problem, record)
        if any(result.get("passed") is False for _, record in records for result in record["results"]):
            raise typer.Exit(1)


def run_once(
    problem: Problem, tensors: Sequence[torch.Tensor], device: torch.device, check: bool, output: Path | None = None
) -> dict[str, Any]:
    """What `--json` prints of it."""
    before = [x.clone() for x in tensors] if check and problem.replay and problem.replay.overwrites else tensors
    results, names = problem.call(tensors, device)(), [name.text for name in problem.compiled.function.returns]
    errors = errors_against_float64(problem.compiled, before, results) if check else [None] * len(results)
    if output is not None:
        tensor_files.write_tensors(output, dict(zip(names, results, strict=True)))
    return problem.describe() | {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "the interpreter",
        "kernels": [kernel.name for kernel in problem.compiled.kernels],
        "results": list(map(_summary, names, results, errors)),
    }


def _place(
    problem: Problem, given: Mapping[str, torch.Tensor], device: torch.device
) -> tuple[Problem, list[torch.Tensor]]:
    """The file's tensors in the declared types and layouts, and the sizes that they give the named dims."""
    compiled, tensors = problem.compiled, []
    for parameter in compiled.parameters:
        if (name := parameter.name.text) not in given:
            raise Error(
                f"--inputs lacks a parameter: {unknown('tensor', name, given).message}", parameter.name.location
            )
        assert parameter.type.dtype is not None
        tensors.append(tensor_files.as_declared(name, given[name], from_torch(parameter.type.dtype.storage)))
    dims = bind_dims(compiled.function.parameters, compiled.with_bound(tensors))
    if wrong := [name for name, size in problem.dims.items() if dims[name] != size]:
        raise Error(f"--dim gives {wrong[0]} = {problem.dims[wrong[0]]}, but --inputs has {dims[wrong[0]]}")
    problem = replace(problem, dims=dims)
    stored = problem.stored_inputs()
    return problem, [options.fill(problem.empty(x, device), t) for x, t in zip(stored, tensors, strict=True)]


def _summary(name: str, tensor: torch.Tensor, error: float | None) -> dict[str, Any]:
    summary: dict[str, Any] = {"name": name, "dtype": from_torch(tensor.dtype).name, "shape": list(tensor.shape)}
    values = tensor.float() if tensor.itemsize < 4 else tensor
    ends = [end.item() for end in values.aminmax()] if values.numel() else [math.nan] * 2
    summary |= {key: end if math.isfinite(end) else str(end) for key, end in zip(("min", "max"), ends, strict=True)}
    if error is not None:
        summary |= {"passed": error <= 1, "error": error if math.isfinite(error) else str(error)}
    return summary


def _print(problem: Problem, record: dict[str, Any]) -> None:
    print(printable(f"{problem}: {len(record['kernels'])} kernel(s) on {record['device']}"))
    rows = []
    for result in record["results"]:
        row = [
            result["name"],
            f"{result['dtype']}{result['shape']}",
            *(f"{float(result[end]):.6g}" for end in ("min", "max")),
        ]
        if "passed" in result:
            row.append("passed" if result["passed"] else f"FAILED, at {float(result['error']):.3g} times the tolerance")
        rows.append(row)
    print_table(["result", "type", "min", "max", "against float64"][: len(rows[0])], rows)
