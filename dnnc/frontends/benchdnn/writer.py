"""Writes a problem's function as text, from tensors that have oneDNN's names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import ascii_lowercase

import torch

from dnnc.api.loading import parse
from dnnc.errors import Error, unknown
from dnnc.frontends.benchdnn.options import Options
from dnnc.frontends.benchdnn.problem import Invalid, Memory, Problem
from dnnc.frontends.benchdnn.sizes import Dims, Runtime, parse_dims
from dnnc.ir.dtypes import DTYPES
from dnnc.ir.layouts import parse_layout
from dnnc.ir.program import Module

Span = tuple[float, float]


@dataclass
class Replay:
    """A problem's function, and what only a call of it can honour."""

    problem: Problem
    text: str = ""
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    dims: dict[str, int] = field(default_factory=dict)
    """The sizes that oneDNN is given at run time."""
    strides: dict[str, Dims] = field(default_factory=dict)
    """Of the parameters and results that state them."""
    overwrites: dict[str, str] = field(default_factory=dict)
    """For a result that is written in place, its parameter."""
    spans: dict[str, Span] = field(default_factory=dict)
    """Where a parameter's values must lie for the results to mean something: a variance is positive."""

    def module(self) -> Module:
        try:
            module = parse(self.text)
        except Error as error:
            raise Error(error.message, self.problem.location) from None  # the user never saw this text
        module.weights = self.weights
        return module


def op(name: str, *operands: object, **options: object) -> str:
    """A call's text. Options that are None are left out."""
    named = (f"{key} = {_literal(value)}" for key, value in options.items() if value is not None)
    return f"{name}({', '.join([*map(_literal, operands), *named])})"


def _literal(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def dtype_named(name: str) -> str:
    if name not in DTYPES:
        raise Error(f"dnnc cannot honour this data type: {unknown('dtype', name, DTYPES).message}")
    return name


def plain_tag(tag: str, rank: int) -> str:
    """An `x` stands for all the dims that a tag does not name, and then dims beyond the rank are dropped."""
    if "x" in tag:
        letters = ascii_lowercase[:rank]
        tag = tag.replace("x", "".join(x for x in letters if x not in tag.lower()), 1)
        tag = re.sub(r"[0-9]*([a-zA-Z])", lambda found: found[0] * (found[1].lower() in letters), tag)
    if rank and len(parse_layout(tag).order) != rank:
        raise Invalid(f"the tag {tag!r} is not one of {rank} dims")
    return tag


class Writer(Options):
    """A value is its name, as in `%src`. A chain is calls joined by `|>`, and rounds only where it is named."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.replay = Replay(problem)
        self.on_the_host: list[str] = []
        self._memories = dict(problem.memories)
        self._types: dict[str, str] = {}
        self._parameters: list[str] = []
        self._statements: list[str] = []
        self._results: list[str] = []

    def describe(
        self, names: str, dtypes: Sequence[str], tags: Sequence[str] = (), strides: Sequence[str] = ()
    ) -> None:
        """The types that the options give these tensors. A log has its own."""
        count = len(names.split())
        described = zip(names.split(), dtypes, tags or ["any"] * count, strides or [""] * count, strict=True)
        if not self.problem.memories:
            self._memories |= {name: Memory(*rest) for name, *rest in described if rest[0] != "undef"}

    def assume(self, name: str, dtype: str, tag: str = "any", strides: str = "") -> None:
        """The type of a tensor that logs say nothing of."""
        self._memories.setdefault(name, Memory(dtype, tag, strides))

    def has(self, name: str) -> bool:
        return name in self._memories

    def memory(self, name: str) -> Memory:
        """A gradient has its value's type unless it has its own, and logs call a source and its result `data`."""
        value = name.removeprefix("diff_")
        shared = ["diff"] * (value != name) + [value, "data"] if value in ("src", "dst") else [value]
        if not (found := [self._memories[key] for key in (name, *shared) if key in self._memories]):
            raise Error(f"the problem has no type for {name}")
        return found[0]

    def dtype(self, name: str) -> str:
        return dtype_named(self.memory(name).dtype)

    def is_float(self, name: str) -> bool:
        return DTYPES[self.dtype(name)].is_float

    def tag(self, name: str, rank: int, free: str = "abx") -> str:
        """`free` is the choice where the problem leaves it open. Strides give the order of their sizes."""
        memory = self.memory(name)
        if not memory.strides:
            return plain_tag(free if memory.tag in ("any", "undef") else memory.tag, rank)
        if len(strides := parse_dims(memory.strides)) != rank or memory.tag != memory.tag.lower():
            raise Error(f"dnnc cannot honour the strides {memory.strides} of {name}: it needs {rank}, and no blocks")
        return "".join(ascii_lowercase[dim] for dim in sorted(range(rank), key=lambda dim: -strides[dim]))

    def input(self, name: str, dims: Dims, free: str = "abx", span: Span | None = None) -> str:
        self._parameters.append(f"%{name}: {self._type(name, dims, free)}")
        self.replay.spans |= {name: span} if span else {}
        return f"%{name}"

    def constant(self, name: str, value: float, dtype: str = "f32") -> str:
        """A scalar that oneDNN is given at run time. The module binds it."""
        limits = DTYPES[dtype_named(dtype)].limits
        if limits and not (limits[0] <= value <= limits[1] and value == int(value)):
            raise Error(f"{name} is {dtype}, which cannot hold {value}")
        dtype = "s8" if DTYPES[dtype].is_nibble else dtype
        self._memories[name] = Memory(dtype)
        self.replay.weights[name] = torch.tensor(value).to(DTYPES[dtype].storage)
        return self.input(name, [])

    def stand_in(self, name: str, dims: Dims, dtype: str) -> str:
        """An operand that the result is linear in. Its gradient does not read it, so it is no parameter."""
        return self.let(name, op("iota", dims, 0), dtype)

    def let(self, names: str, chain: str, dtype: str | None = None) -> str:
        """By default nothing is rounded to less than f32."""
        wide = "f64" if any(memory.dtype == "f64" for memory in self._memories.values()) else "f32"
        return self._define(names, chain, dtype or wide)

    def output(self, name: str, chain: str, dims: Dims, free: str = "abx", over: str | None = None) -> str:
        """`over` is the parameter whose memory it takes."""
        self._results.append(self._define(name, chain, self._type(name, dims, free)))
        if over is not None:
            source = over.removeprefix("%")
            if self._types[name] != self._types[source] or self.memory(name).strides != self.memory(source).strides:
                raise Invalid(f"{name} cannot be written in place, since its type is not that of {source}")
            self.replay.overwrites[name] = source
        return f"%{name}"

    def gradients(self, results: Mapping[str, str], sources: Sequence[str]) -> list[str]:
        """From results and their cotangents, a chain for each source."""
        names = [f"d_{source.removeprefix('%')}" for source in sources]
        self.let(" ".join(names), op("gradient", list(results), list(results.values()), sources))
        return [op("reorder", f"%{name}") for name in names]

    def in_place(self, source: str) -> str | None:
        return source if self.flag("inplace") else None

    def finish(self) -> Replay:
        self.require_all_read()
        lines = [*self._statements, f"return {', '.join(self._results)}"]
        self.replay.text = f"func @{self.problem.driver}({', '.join(self._parameters)}) {{ {' '.join(lines)} }}"
        return self.replay

    def _define(self, names: str, chain: str, declared: str) -> str:
        values = [f"%{name}" for name in names.split()]
        self._statements.append(f"{', '.join(values)} = {chain} : {declared}\n")
        return values[0]

    def _type(self, name: str, dims: Dims, free: str) -> str:
        tag, strides = self.tag(name, len(dims), free), self.memory(name).strides
        if strides and DTYPES[self.dtype(name)].is_nibble:
            raise Error(f"dnnc cannot honour the strides of {name}, which has 4 bits")
        self.replay.strides |= {name: parse_dims(strides)} if strides else {}
        self.replay.dims |= {size.name: int(size) for size in dims if isinstance(size, Runtime)}
        layout = "" if len(dims) < 2 and tag == tag.lower() else f"{{{tag}}}"
        self._types[name] = f"{self.dtype(name)}{_literal(list(dims))}{layout}"
        return self._types[name] + " on cpu" * (name in self.on_the_host)
