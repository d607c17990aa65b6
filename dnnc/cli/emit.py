"""`dnnc compile`"""

from __future__ import annotations

import re
import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import torch
import typer

from dnnc.api.compiled import Compiled
from dnnc.cli import options, sources
from dnnc.cli.diagram import draw_groups
from dnnc.cli.options import Problem
from dnnc.cli.saving import saving
from dnnc.display import print_json, progress, track
from dnnc.errors import Error, located
from dnnc.ir.printer import print_graph, print_groups
from dnnc.lowering.target import Target
from dnnc.passes.contract import contract
from dnnc.passes.simplify import simplify
from dnnc.runtime.devices import default_device, target_of
from dnnc.runtime.executable import Executable
from dnnc.tuning import session

_ASSUMED_SIZE = 64
_META = torch.device("meta")
_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}


class Stage(StrEnum):
    ir = "ir"
    core = "core"
    fused = "fused"
    triton = "triton"
    ttir = "ttir"
    ttgir = "ttgir"
    ptx = "ptx"
    svg = "svg"


def compile_file(
    files: options.Sources,
    emit: Annotated[Stage, typer.Option(help="The stage to print.")] = Stage.triton,
    func: options.Func = None,
    dim: options.Dims = None,
    driver: options.Driver = None,
    target: Annotated[str | None, typer.Option(help="sm_80, sm_90, ...; by default this GPU, or else sm_90.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save it to this file.")] = None,
    json: options.Json = False,
) -> None:
    """Print a stage of compilation. This needs no GPU."""
    with sources.problems(files, func, dim, driver) as problems:
        gpu = _target(target)
        if output is not None and sources.is_read(output, files, problems):
            raise Error(f"-o would overwrite the program, {output}")
        if emit is Stage.svg and len(problems) > 1 and (output is not None or not json):
            raise Error("--emit svg draws one graph, but there are several problems")
        with progress() as bar:
            texts = [stage_text(problem, emit, gpu, is_local=target is None) for problem in track(bar, problems)]
        if output is not None:
            with saving(output) as new:
                new.write_text("\n".join(texts), encoding="utf-8")
        if json:
            print_json([p.describe() | {"stage": emit, "text": text} for p, text in zip(problems, texts, strict=True)])
        elif output is None:
            print("\n".join(texts), end="")


def _target(name: str | None) -> Target:
    if name is None:
        return target_of(default_device())
    if not (parts := re.fullmatch(r"sm_([0-9]{2,3})", name)) or int(parts[1]) not in _SHARED_KIB:
        raise Error(f"unknown target {name!r}; expected one of: {', '.join(f'sm_{n}' for n in _SHARED_KIB)}")
    return Target(name, int(parts[1]), shared_bytes=_SHARED_KIB[int(parts[1])] << 10)


def stage_text(problem: Problem, stage: Stage, target: Target, is_local: bool) -> str:
    function = problem.compiled.function
    if stage is Stage.ir:
        return "\n".join(map(str, function.with_callees()))
    if assumed := {name: _ASSUMED_SIZE for name in function.dim_names if name not in problem.dims}:
        print(f"note: taking {', '.join(assumed)} as {_ASSUMED_SIZE}; --dim gives other sizes", file=sys.stderr)
    problem = replace(problem, compiled=Compiled(function), dims={**assumed, **problem.dims})
    tensors = [problem.empty(x, _META) for x in problem.stored_inputs()]
    graph, sizes = problem.compiled.specialize(tensors, problem.dims)
    if stage is Stage.core:
        return print_graph(simplify(contract(graph)))
    with located(problem.replay.problem.location if problem.replay else function.name.location):
        executable = Executable(graph)
        if stage is Stage.fused:
            return print_groups(executable.groups)
        if stage is Stage.svg:
            return draw_groups(executable.graph, executable.groups)
        device = default_device() if is_local else torch.device("cpu")
        plan = executable.plan(tensors, problem.outs(tensors, _META), sizes, target, session.chooser, device)
    kernels = [launch.kernel for launch in plan.launches]
    if stage is Stage.triton:
        return "\n\n".join(f"# {kernel.config}\n{kernel.source}" for kernel in kernels)
    return "\n".join(kernel.compile().asm[stage.value] for kernel in kernels)
