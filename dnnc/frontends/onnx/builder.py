"""Collects a function's parameters and statements. Unlike the recorder behind `dnnc.jit`, it keeps dims symbolic."""

from __future__ import annotations

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from dnnc.errors import Error, Location
from dnnc.frontends.onnx import tensors
from dnnc.frontends.onnx.folding import Folder, Unfolded
from dnnc.frontends.onnx.values import Operand, Tie, Value
from dnnc.ir import limits
from dnnc.ir.dtypes import S32, S64, DType
from dnnc.ir.expr import Expr, Shape, Size, Symbol, Unresolved, of, only_atom, symbols
from dnnc.ir.graph import Input
from dnnc.ir.program import Argument, Call, Function, FunctionName, Module, Parameter, Statement, Type, ValueName, Word
from dnnc.passes.expand import Scope


@dataclass(frozen=True)
class _Step:
    """A statement whose values may still be renamed."""

    op: str
    arguments: Sequence[tuple[str | None, Any]]
    dtype: DType | None
    results: list[Value]
    location: Location | None

    def items(self) -> Iterator[Any]:
        for _, argument in self.arguments:
            yield from argument if isinstance(argument, list | tuple) else [argument]

    def operands(self) -> list[Value]:
        return [item for item in self.items() if isinstance(item, Value)]

    def statement(self, names: Iterable[str] = ()) -> Statement:
        call = Call(Word(self.op, self.location), tuple(Argument(keyword, _item(x)) for keyword, x in self.arguments))
        return Statement(tuple(map(ValueName, names or (x.name for x in self.results))), (call,), Type(self.dtype))


def _item(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return tuple(Word(str(n)) if isinstance(n, Expr) and _is_name(n) else _item(n) for n in x)
    return ValueName(x.name) if isinstance(x, Value) else Word(x) if isinstance(x, str) else x


def _union(a: frozenset[str], b: frozenset[str]) -> frozenset[str]:
    """Mostly one of the two, since a set for each value would take memory for values times inputs."""
    return a if b <= a else b if a <= b else a | b


def _is_name(size: Size) -> bool:
    return isinstance(only_atom(size), Symbol)


class Builder:
    def __init__(self, reserved: Collection[str], is_exact: bool) -> None:
        """No value gets one of the `reserved` names unasked. One that `is_exact` assumes nothing about sizes."""
        self.stem = "value"
        """What new values are named after."""
        self.location: Location | None = None
        """Where a call finds fault with the new statements."""
        self.folder = Folder()
        self.ties: list[tuple[Symbol, Size]] = []
        """Inputs' dims that were found to equal other sizes."""
        self.ops = 0
        """How many statements were added, be they needed or not."""
        self._scope, self._reserved, self._is_exact = Scope(Module(), {}), reserved, is_exact
        self._steps: list[_Step] = []
        self._parameters: dict[Value, Input] = {}
        self._assumptions: dict[Size, Value] = {}
        self._counter = itertools.count()
        self._draws = itertools.count()

    def input(self, name: str, dtype: DType, shape: Shape) -> Value:
        self._scope.dims |= {symbol.name: of(symbol) for symbol in symbols(*shape)}
        return self._parameter(name, dtype, shape, frozenset([name])).to(dtype)

    def weight(self, array: NDArray[Any], dtype: DType, name: str = "") -> Value:
        value = self._parameter(name or self._fresh(), dtype, array.shape, frozenset())
        self.folder.weights[self._parameters[value]] = tensors.to_torch(array, value.dtype)
        value = value.to(dtype)
        value.is_zero = not dtype.is_float and not array.any()
        return value

    def full(self, number: Operand, dtype: DType, shape: Sequence[Size] = ()) -> Value:
        return self.op("broadcast", number, shape=tuple(shape), dtype=dtype)

    def random(self, like: Value, seed: int | None) -> Value:
        """A draw for each element. A function keeps no state, so it takes a seed of the call's as its last input."""
        return self._seed.op("random", like=like, stream=zlib.crc32(f"{seed} {next(self._draws)}".encode()) >> 1)

    @functools.cached_property
    def _seed(self) -> Value:
        names = ("seed" + "_" * n for n in itertools.count())
        return self.input(next(name for name in names if name not in self._reserved), S64, ())

    def op(self, op: str, /, *operands: Operand | None, **named: Any) -> Value:
        return self.results(op, 1, *operands, **named)[0]

    def results(
        self,
        op: str,
        count: int,
        /,
        *operands: Operand | None,
        dtype: DType | None = None,
        expect: Shape | None = None,
        **named: Any,
    ) -> list[Value]:
        """`expect` is the shape of the result, for a primitive that cannot find it until the call gives the sizes."""
        self.ops += 1
        limits.OPS.check(self.ops)
        arguments = [(key, x) for key, x in [*((None, x) for x in operands), *named.items()] if x is not None]
        step, names = _Step(op, arguments, dtype, [], self.location), [self._fresh() for _ in range(count)]
        try:
            self._scope.run(step.statement(names))
        except Unresolved as unresolved:
            if (expect := named.get("shape", expect)) is None or count > 1:
                raise Unfolded(f"`{op}` needs the size of {', '.join(sorted(unresolved.names))}") from None
            self._scope.values[names[0]] = Input(dtype or step.operands()[0].dtype, expect, (), name=names[0])
        inputs = functools.reduce(_union, (x.inputs for x in step.operands()), frozenset[str]())
        reads_dims = any(isinstance(x, Expr) for x in operands) or any(x.reads_dims for x in step.operands())
        step.results.extend(Value(self, name, self._scope.values[name], inputs, reads_dims) for name in names)
        self._steps.append(step)
        return list(step.results)

    def assume(self, size: Size) -> None:
        """Adds a statement that computes nothing, and refuses a call at which `size` is negative."""
        if self._is_exact:
            raise Unresolved(symbol.name for symbol in symbols(size))
        if size not in self._assumptions and (place := self.location):
            self.location = replace(place, text=f"{place.text} is taken only where {size} >= 0")
            self._assumptions[size], self.location = self.op("iota", shape=(size,), axis=0, dtype=S32), place

    @contextlib.contextmanager
    def finding_ties(self) -> Iterator[None]:
        """Goes on after a tie, and then raises all of a graph's at once, since each start costs a whole import."""
        if self.ties:  # those of the graph round this one may decide whether it runs
            raise Tie(self.ties)
        try:
            yield
        except (Error, Tie):
            if not self.ties:
                raise
        if found := self.ties:
            self.ties = []
            raise Tie(found)

    def scan(
        self,
        step: Callable[..., Sequence[Value]],
        sequences: Sequence[Value],
        states: Sequence[Value],
        **options: Any,
    ) -> tuple[list[Value], list[Value]]:
        """The outputs and the final states. `step(*xs, *states)` gives the next states, and then its outputs.

        What it computes from its arguments becomes the cell, and all else that it uses the cell's weights.
        """
        likes = [*((x.dtype, x.shape[1:]) for x in sequences), *((h.dtype, h.shape) for h in states)]
        own = [self._placeholder(dtype, shape) for dtype, shape in likes]
        start, marks = len(self._steps), {x.name for x in own}
        returned = [x.op("reorder") if x in own else x for x in step(*own)]
        inside = [s for s in self._steps[start:] if s.results[0].inputs & marks]
        self._steps[start:] = [s for s in self._steps[start:] if not s.results[0].inputs & marks]
        used = [*(x for s in inside for x in s.operands()), *returned]
        weights = list(dict.fromkeys(x for x in used if not x.inputs & marks))
        # A cell knows only the dims that its parameters name.
        named = {extent for x in (*own, *weights) for extent in x.shape}
        needed = symbols(*(n for s in inside for n in s.items() if isinstance(n, Expr)))
        weights += [self.full(0, own[0].dtype, [of(n)]) for n in sorted(needed, key=str) if of(n) not in named]
        cell = self._function(f"cell{len(self._scope.module)}", [*own, *weights], inside, returned)
        outputs = max(len(returned) - len(states), 1)
        results = self.results(
            "scan", outputs + len(states), cell=cell, inputs=sequences, state=states, weights=weights, **options
        )
        return results[:outputs], results[outputs:]

    def name(self, value: Value, name: str) -> None:
        """Gives it one of the reserved names, unless it has one or that is taken."""
        if value.name not in self._reserved and name not in self._scope.values:
            self._scope.values[name], value.name = value.node, name

    def finish(self, outputs: Sequence[tuple[str, Value]]) -> Module:
        """Without what the outputs do not need, as most arithmetic on shapes."""
        results = {name: self._result(name, value) for name, value in dict(outputs).items()}
        returned = [results[name] for name, _ in outputs]
        needed, steps = {*returned, *self._assumptions.values()}, []
        for step in reversed(self._steps):
            if needed.intersection(step.results):
                needed.update(step.operands())
                steps.append(step)
        parameters = [x for x in self._parameters if x.inputs or x in needed]
        self._function("main", parameters, steps[::-1], returned)
        self._scope.module.weights = {
            x.name: self.folder.weights[self._parameters[x]] for x in parameters if not x.inputs
        }
        return self._scope.module

    def _result(self, name: str, value: Value) -> Value:
        dtype = tensors.travelling_as(value.dtype, value.shape)
        if (value.name, value.dtype) == (name, dtype):
            return value
        copy = value.op("reorder", dtype=dtype)
        if value.name == name:
            self._scope.values[copy.name], value.name = value.node, copy.name
        copy.name = self._fresh() if any(x.name == name for x in self._parameters) else name
        return copy

    def _function(
        self, name: str, parameters: Sequence[Value], steps: Sequence[_Step], returned: Sequence[Value]
    ) -> FunctionName:
        declared = tuple(self._declared(x.name, x.dtype, x.shape) for x in parameters)
        statements, returns = tuple(s.statement() for s in steps), tuple(ValueName(x.name) for x in returned)
        self._scope.module.functions[name] = Function(
            FunctionName(name), declared, statements, returns, self._scope.module
        )
        return FunctionName(name)

    def _declared(self, name: str, dtype: DType, shape: Shape) -> Parameter:
        """A type holds no formula, so in a cell such a dim gets a name of its own."""
        spare = (dim for n in self._counter if (dim := f"n{n}") not in self._scope.dims)
        dims = (n if isinstance(n, int) else str(n) if _is_name(n) else next(spare) for n in shape)
        return Parameter(ValueName(name), Type(dtype, tuple(dims)))

    def _parameter(self, name: str, dtype: DType, shape: Shape, inputs: frozenset[str]) -> Value:
        stored = self._scope.declare(self._declared(name, tensors.travelling_as(dtype, shape), shape))
        value = Value(self, name, self._scope.values[name], inputs)
        self._parameters[value] = stored
        return value

    def _placeholder(self, dtype: DType, shape: Shape) -> Value:
        name = self._fresh()
        self._scope.values[name] = Input(dtype, shape, (), name=name)
        return Value(self, name, self._scope.values[name], frozenset([name]))

    def _fresh(self) -> str:
        return next(name for n in self._counter if (name := f"{self.stem}_{n}") not in self._reserved)
