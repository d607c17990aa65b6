"""The options that the commands share, and the problems that they describe."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
import typer

from dnnc.api.compiled import Compiled, compile
from dnnc.errors import Error, unknown
from dnnc.frontends.files import load
from dnnc.ir.graph import Input
from dnnc.ir.program import Module
from dnnc.passes.expand import Scope
from dnnc.runtime.checking import random_values
from dnnc.runtime.devices import engine_device

File = Annotated[Path, typer.Argument(help="A .dnn file.", show_default=False)]
Files = Annotated[list[Path], typer.Argument(help="One or more .dnn files.", show_default=False)]
Func = Annotated[str | None, typer.Option("--func", help="The function to take; by default the only one, or @main.")]
Dims = Annotated[list[str] | None, typer.Option("--dim", help="Binds a named dim: B=32, or B=1,8,64 for several runs.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


@dataclass(frozen=True)
class Problem:
    """A function at some sizes. The dims include those that its weights fix."""

    file: Path
    compiled: Compiled
    dims: Mapping[str, int]

    def describe(self) -> dict[str, object]:
        return {"file": str(self.file), "function": self.compiled.function.name.text, "dims": dict(self.dims)}

    def __str__(self) -> str:
        return " ".join([self.compiled.function.name.text, *(f"{name}={size}" for name, size in self.dims.items())])

    def stored_inputs(self) -> list[Input]:
        """The parameters that a call gives, as their tensors are shaped."""
        if missing := [name for name in self.compiled.function.dim_names if name not in self.dims]:
            raise Error(f"dim {missing[0]} has no size; give one, as in --dim {missing[0]}=32")
        return list(map(Scope(Module(), {**self.dims}).declare, self.compiled.parameters))

    def random_inputs(self, device: torch.device, seed: int = 0) -> list[torch.Tensor]:
        generator = torch.Generator(device).manual_seed(seed)
        tensors = {x: empty(x, engine_device(x.engine, device)) for x in self.stored_inputs()}
        return [t.copy_(random_values(x.dtype, t.shape, generator)) for x, t in tensors.items()]


def empty(x: Input, device: torch.device) -> torch.Tensor:
    """In the declared layout."""
    shape = [int(extent) for extent in x.shape]
    try:
        return torch.empty_permuted(shape, x.order or list(range(x.rank)), dtype=x.dtype.storage, device=device)
    except RuntimeError:
        raise Error(f"{x.name!r}, {x.dtype}{shape}, does not fit in the memory of {device}") from None


def problems(files: Sequence[Path], func: str | None, dims: Sequence[str] | None) -> Iterator[Problem]:
    sizes = dict(map(_parse_dim, dims or ()))
    modules = [load(file) for file in files]
    functions = [compile(module if func is None else module[func.removeprefix("@")]) for module in modules]
    known = {name: None for compiled in functions for name in compiled.function.dim_names}
    for name in sizes.keys() - known.keys():
        raise unknown("dim", name, known)
    for file, compiled in zip(files, functions, strict=True):
        names = [name for name in sizes if name in compiled.function.dim_names]
        for values in itertools.product(*(sizes[name] for name in names)):
            yield Problem(file, compiled, compiled.bound_dims | dict(zip(names, values, strict=True)))


def _parse_dim(text: str) -> tuple[str, list[int]]:
    if not (parts := re.fullmatch(r"(\w+)=([0-9]{1,18}(?:,[0-9]{1,18})*)", text.replace(" ", ""))):
        raise Error(f"--dim takes NAME=SIZE or NAME=SIZE,SIZE,..., not {text!r}")
    return parts[1], [int(size) for size in parts[2].split(",")]
