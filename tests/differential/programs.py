"""A program that is drawn statement by statement. The compiler's own inference gives each value's type."""

import math
import re
from dataclasses import dataclass, field
from string import ascii_lowercase
from typing import NamedTuple

from hypothesis import strategies as st
from support import program

import dnnc
from dnnc.ir.dtypes import DTYPES, DType
from dnnc.passes.expand import expand

SIZES = (2, 1, 3, 4, 5, 7, 8, 16, 19, 32, 49, 64, 130, 700, 2500)


class Value(NamedTuple):
    name: str
    dtype: DType
    shape: list[int]

    def __str__(self):
        return self.name


class Unfit(Exception):
    """A step does not apply to its operand, or its result would be too large."""


@dataclass
class Program:
    cells: dict = field(default_factory=dict)
    parameters: dict = field(default_factory=dict)
    """For each, its kind of values: a spread of normal ones, the two ends of uniform ones, or "mask"."""
    types: dict = field(default_factory=dict)
    statements: list = field(default_factory=list)
    results: list = field(default_factory=list)
    dims: dict = field(default_factory=dict)

    def __str__(self):
        return self._module(self.parameters, self.statements, self.results)

    def alone(self, statement):
        """A module of just that statement, the values that it reads, and those that it defines."""
        defined, read = (list(dict.fromkeys(re.findall(r"%\w+", side))) for side in statement.split("=", 1))
        return dnnc.parse(self._module(read, [statement], defined)), read, defined

    def _module(self, parameters, statements, results):
        declared = ", ".join(f"{name}: {self.types[name]}" for name in parameters)
        cells = "".join(text for name, text in self.cells.items() if f"({name}," in "".join(statements))
        return cells + program(declared, "\n  ".join(statements), ", ".join(results)).replace("@f(", "@main(")


class Draft:
    """Every choice is of fewer than 100 options: larger ones would draw on the constants of the imported modules."""

    def __init__(self, draw, most_elements):
        self.draw, self.most_elements = draw, most_elements
        self.program, self.values, self.named = Program(), [], {}
        self.floats = self.pick([["f32"], ["f32"], ["f16"], ["bf16"], ["f32", "f16", "bf16"], ["f32", "f32", "f64"]])

    def pick(self, options):
        """Shrinks towards the first."""
        return options[self.draw(st.integers(0, len(options) - 1))]

    def sometimes(self, one_in):
        return self.pick(range(one_in)) == one_in - 1

    def shuffled(self, items):
        left = list(items)
        return [left.pop(self.pick(range(len(left)))) for _ in range(len(left))]

    def size(self, most):
        return self.pick([size for size in SIZES if size <= most])

    def shape(self, rank):
        shape = []
        for _ in range(rank):
            shape.append(self.size(self.most_elements / 3 / math.prod(shape)))
        return self.shuffled(shape)

    def broadcasting_to(self, shape):
        return [1 if self.sometimes(3) else size for size in shape][self.sometimes(4) :]

    def spelt(self, shape):
        return f"[{', '.join(str(self.named.get(size, size)) for size in shape)}]"

    def layout(self, shape, dtype):
        letters = "".join(self.shuffled(ascii_lowercase[: len(shape)])) if shape and self.sometimes(2) else ""
        if dtype in ("s4", "u4") or not letters:
            return ""
        blocked = self.pick(letters)
        if self.sometimes(4) and shape[ord(blocked) - ord("a")] not in self.named:
            return f"{{{letters.replace(blocked, blocked.upper())}{self.pick([4, 16])}{blocked}}}"
        return f"{{{letters}}}"

    def parameter(self, shape, dtype=None, kind=1):
        if math.prod(shape) > 4 * self.most_elements:
            raise Unfit
        name, dtype = f"%p{len(self.program.parameters)}", dtype or self.pick(self.floats)
        self.program.parameters[name] = kind
        self.program.types[name] = f"{dtype}{self.spelt(shape)}{self.layout(shape, dtype)}"
        return Value(name, DTYPES[dtype], list(shape))

    def statement(self, calls, declared=None, results=1):
        """Gives its first result. Any others may be read or returned later."""
        names = [f"%v{len(self.program.statements)}{'_' * at}" for at in range(results)]
        declared = self.pick([*self.floats, "f32"]) if declared is None else declared
        text = f"{', '.join(names)} = {calls}" + f" : {declared}" * bool(declared)
        try:
            graph = expand(self.program.alone(text)[0].entry, self.program.dims)
        except dnnc.Error as error:
            raise Unfit(error) from None
        values = [Value(f"%{y.name}", y.node.dtype, list(y.node.shape)) for y in graph.outputs]
        if not all(0 < math.prod(value.shape) <= 2 * self.most_elements for value in values):
            raise Unfit
        self.program.statements.append(text)
        self.program.types |= {value.name: f"{value.dtype}{self.spelt(value.shape)}" for value in values}
        self.values += values[::-1]
        return values[0]

    def with_rank(self, x, least, most):
        """The same elements, with leading dims added or merged."""
        if least <= len(x.shape) <= most:
            return x
        merged = len(x.shape) - most + 1
        shape = [math.prod(x.shape[:merged]), *x.shape[merged:]] if merged > 1 else [1] * least + x.shape
        return self.statement(f"reshape({x}, shape = {shape[-most if merged > 1 else -least :]})", "")

    def finish(self, results):
        """Drops what the results do not need."""
        program, needed, kept = self.program, set(results), []
        for statement in reversed(program.statements):
            if needed & set(re.findall(r"%\w+", statement.split("=")[0])):
                needed |= set(re.findall(r"%\w+", statement))
                kept.insert(0, statement)
        program.parameters = {name: kind for name, kind in program.parameters.items() if name in needed}
        program.statements, program.results = kept, results
        try:
            dnnc.parse(str(program))
        except dnnc.Error:  # a computed size equals a named one only by chance
            program.statements = [re.sub(r"\bN(?=\d)", "", statement) for statement in kept]
            program.types = {name: re.sub(r"\bN(?=\d)", "", text) for name, text in program.types.items()}
        return program


def options(**given):
    """Named arguments as text, without those that are None."""
    written = ((name, str(x).lower() if isinstance(x, bool) else x) for name, x in given.items() if x is not None)
    return "".join(f", {name} = {x}" for name, x in written)
