"""The options that the commands share, and the problems that they describe."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from dnnc.api.compiled import Compiled
from dnnc.errors import Error
from dnnc.frontends.benchdnn import Replay
from dnnc.ir import expr
from dnnc.ir.graph import Input
from dnnc.ir.program import Module
from dnnc.passes.expand import Scope
from dnnc.runtime.checking import random_values
from dnnc.runtime.devices import engine_device

_SOURCES = "Files: .dnn, .onnx, benchdnn's batch files, or logs of ONEDNN_VERBOSE=1. Or else benchdnn's arguments."
Sources = Annotated[list[str], typer.Argument(help=_SOURCES, metavar="FILE...", show_default=False)]
Driver = Annotated[str | None, typer.Option(help="benchdnn's driver, such as conv. Of a log, only those are taken.")]
Func = Annotated[str | None, typer.Option("--func", help="The function to take; by default the only one, or @main.")]
Dims = Annotated[list[str] | None, typer.Option("--dim", help="Binds a named dim: B=32, or B=1,8,64 for several runs.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


@dataclass(frozen=True)
class Problem:
    """A function at some sizes. The dims include those that its weights fix."""

    file: Path
    compiled: Compiled
    dims: Mapping[str, int]
    replay: Replay | None = None
    """If it is one of oneDNN's."""

    @property
    def name(self) -> str:
        return self.compiled.function.name.text

    def describe(self) -> dict[str, object]:
        described: dict[str, object] = {"file": str(self.file), "function": self.name, "dims": dict(self.dims)}
        if self.replay is None:
            return described
        stated = self.replay.problem
        return described | {"line": stated.location.line, "problem": str(stated), "calls": stated.calls}

    def __str__(self) -> str:
        if self.replay is not None:
            return str(self.replay.problem) + f" ({self.replay.problem.calls} calls)" * (self.replay.problem.calls > 1)
        return " ".join([self.name, *(f"{name}={size}" for name, size in self.dims.items())])

    def stored_inputs(self) -> list[Input]:
        """The parameters that a call gives, as their tensors are shaped."""
        if missing := [name for name in self.compiled.function.dim_names if name not in self.dims]:
            raise Error(f"dim {missing[0]} has no size; give one, as in --dim {missing[0]}=32")
        return list(map(Scope(Module(), {**self.dims}).declare, self.compiled.parameters))

    def empty(self, x: Input, device: torch.device) -> torch.Tensor:
        home = device if device.type == "meta" else engine_device(x.engine, device)
        return empty(x, home, self.replay.strides.get(x.name) if self.replay else None)

    def random_inputs(self, device: torch.device, seed: int = 0) -> list[torch.Tensor]:
        generator, spans = torch.Generator(device).manual_seed(seed), self.replay.spans if self.replay else {}
        tensors = {x: self.empty(x, device) for x in self.stored_inputs()}
        for x, tensor in tensors.items():
            if x.name in spans:
                fill(tensor, torch.empty(tensor.shape, device=device).uniform_(*spans[x.name], generator=generator))
            else:
                fill(tensor, random_values(x.dtype, tensor.shape, generator))
        return list(tensors.values())

    def outs(self, tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor | None]:
        """Where the results go, if any is written in place or has strides of its own."""
        replay, compiled = self.replay, self.compiled
        if replay is None or not (replay.overwrites or replay.strides):
            return []
        given = {parameter.name.text: x for parameter, x in zip(compiled.parameters, tensors, strict=True)}
        graph, sizes = compiled.specialize(compiled.with_bound(tensors), self.dims)
        outs: list[torch.Tensor | None] = []
        for y in graph.outputs:
            like = Input(y.node.dtype, tuple(expr.evaluate(n, sizes) for n in y.node.shape), (), y.engine, name=y.name)
            if y.name in replay.overwrites:
                outs.append(given[replay.overwrites[y.name]])
            else:
                outs.append(self.empty(like, device) if y.name in replay.strides else None)
        return outs

    def call(self, tensors: Sequence[torch.Tensor], device: torch.device) -> Callable[[], Sequence[torch.Tensor]]:
        return partial(self.compiled.run, tensors, self.outs(tensors, device))


def empty(x: Input, device: torch.device, strides: Sequence[int] | None = None) -> torch.Tensor:
    """In the declared layout, unless there are strides."""
    shape = [int(extent) for extent in x.shape]
    try:
        if strides is not None:
            return torch.empty_strided(shape, strides, dtype=x.dtype.storage, device=device)
        return torch.empty_permuted(shape, x.order or list(range(x.rank)), dtype=x.dtype.storage, device=device)
    except RuntimeError:
        raise Error(f"{x.name!r}, {x.dtype}{shape}, does not fit in the memory of {device}") from None


def fill(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Along a stride of 0, the first value serves."""
    distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
    tensor[distinct].copy_(values[distinct])
    return tensor
