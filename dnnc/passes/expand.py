"""A function of primitives to a graph of core ops. This is where shapes and dtypes are inferred and checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dnnc.errors import Error, located, unknown
from dnnc.ir import limits, storage
from dnnc.ir.cells.rows import MixedRows
from dnnc.ir.dtypes import F64, U8
from dnnc.ir.expr import Expr, Shape, Size, Symbol, of, product, substitute
from dnnc.ir.graph import Graph, Input, Node, Output
from dnnc.ir.maps import cast
from dnnc.ir.printer import print_item
from dnnc.ir.program import (
    MAX_RANK,
    Call,
    Function,
    FunctionName,
    Module,
    Name,
    Parameter,
    Statement,
    Type,
    ValueName,
    Word,
)
from dnnc.ir.verifier import PIPED, arguments_of
from dnnc.passes.attend import find_attention
from dnnc.passes.garbage import collecting_later
from dnnc.primitives import PRIMITIVES

_COUNTS = ("index", "seed", "lengths")


@collecting_later()
def expand(function: Function, constants: Mapping[str, int]) -> Graph:
    """`constants` gives some of the named dims a value; the others stay symbols.

    Raises `Unresolved` if the structure of the graph depends on one of those.
    """
    scope = Scope(function.module, {name: constants.get(name, of(Symbol(name))) for name in function.dim_names})
    inputs = tuple(map(scope.declare, function.parameters))
    for statement in function.statements:
        scope.run(statement)
    return find_attention(Graph(function.name.text, inputs, tuple(map(scope.output, function.returns))))


@dataclass
class Scope:
    """The values of a function so far."""

    module: Module
    dims: dict[str, Size]

    def __post_init__(self) -> None:
        self.values: dict[str, Node] = {}
        self.types: dict[str, Type] = {}

    def declare(self, parameter: Parameter) -> Input:
        declared, name = parameter.type, parameter.name.text
        assert declared.dtype is not None
        with located(declared.location):
            shape = _within_limits(self._shape(declared))
            stored = Input(
                U8 if declared.dtype.is_nibble else declared.dtype,
                storage.stored_shape(declared.dtype, shape, declared.layout),
                (),
                declared.engine,
                storage.stored_order(declared.dtype, shape, declared.layout),
                name=name,
            )
        self.values[name], self.types[name] = storage.unpack(stored, declared.dtype, shape, declared.layout), declared
        return stored

    def run(self, statement: Statement) -> None:
        declared, first_call = statement.type, statement.calls[0]
        dtype = declared.dtype
        results: list[Node] = []
        for position, call in enumerate(statement.calls):
            primitive = PRIMITIVES[call.op.text]
            resolve = partial(self._resolve, piped=results[:1])
            with located(call.op.location), self._blaming_cells(call):
                arguments = primitive.bind(arguments_of(statement, position), resolve)
                if declared.dtype is F64:
                    arguments |= _in_f64(arguments, primitive.variadic)
                first, *others = primitive.expand(arguments)
                _within_limits(first.shape)
            results = [first, *(results[1:] if position else others)]
            if dtype is None and primitive.result_dtype:
                dtype = primitive.result_dtype(arguments, first)
            tensors = (self.values[item.text] for item in call.items() if isinstance(item, ValueName))
            dtype = dtype or next(tensors, first).dtype
        assert dtype is not None
        if len(statement.results) > len(results):
            extra = statement.results[len(results)]
            raise Error(
                f"{first_call.op.text} has {len(results)} result(s), not {len(statement.results)}", extra.location
            )
        results[0] = cast(results[0], dtype)
        with located(declared.location):
            if declared.dims is not None and self._shape(declared) != results[0].shape:
                raise Error(f"the result's shape is {list(results[0].shape)}, not {list(self._shape(declared))}")
            if declared.layout:
                storage.stored_shape(dtype, results[0].shape, declared.layout)
        for name, node in zip(statement.results, results, strict=False):
            self.values[name.text] = node if node.name else replace(node, name=name.text)
            self.types[name.text] = declared if name is statement.results[0] else Type()

    def output(self, name: ValueName) -> Output:
        value, declared = self.values[name.text], self.types[name.text]
        with located(declared.location or name.location):
            order = storage.stored_order(value.dtype, value.shape, declared.layout)
            return Output(name.text, storage.pack(value, declared.layout), order, declared.engine)

    @contextmanager
    def _blaming_cells(self, call: Call) -> Iterator[None]:
        """An error about a cell's value points at the line that makes it, or failing that, the next that is known."""
        try:
            yield
        except MixedRows as error:
            cells = (self.module[item.text] for item in call.items() if isinstance(item, FunctionName))
            known = {name.text: name.location for cell in cells for name in _mentions(cell)[::-1] if name.location}
            raise Error(error.message, next((known[x] for x in error.values if x in known), None)) from None

    def _shape(self, declared: Type) -> Shape:
        return tuple(self.dims[dim] if isinstance(dim, str) else dim for dim in declared.dims or ())

    def _resolve(self, name: Name | Expr, piped: Sequence[Node]) -> Any:
        if isinstance(name, Expr):
            try:
                return substitute(name, {Symbol(dim): size for dim, size in self.dims.items()})
            except ZeroDivisionError:
                raise Error(f"{print_item(name)} divides by 0") from None
        if isinstance(name, FunctionName):
            return partial(_expand_cell, self.module[name.text])
        if isinstance(name, Word):
            if name.text not in self.dims:
                raise unknown("dim", name.text, self.dims)
            return self.dims[name.text]
        return piped[0] if name is PIPED else self.values[name.text]


def _in_f64(arguments: Mapping[str, Any], variadic: str | None) -> dict[str, Any]:
    """The operands that are computed with."""
    single = {key: cast(x, F64) for key, x in arguments.items() if isinstance(x, Node) and key not in _COUNTS}
    return single | ({variadic: [cast(x, F64) for x in arguments[variadic]]} if variadic else {})


def _expand_cell(cell: Function, operands: Sequence[Node]) -> Graph:
    if len(operands) != len(cell.parameters):
        raise Error(f"{print_item(cell.name)} has {len(cell.parameters)} parameters, but gets {len(operands)} values")
    scope, inputs = Scope(cell.module, {}), []
    for parameter, operand in zip(cell.parameters, operands, strict=True):
        for dim, extent in zip(parameter.type.dims or (), operand.shape, strict=False):
            if isinstance(dim, str):
                scope.dims.setdefault(dim, extent)
        same_rank = len(parameter.type.dims or ()) == operand.rank
        plain = replace(parameter, type=replace(parameter.type, layout=None))
        stored = scope.declare(plain) if same_rank else None
        if stored is None or (stored.dtype, stored.shape) != (operand.dtype, operand.shape):
            message = f"{print_item(parameter.name)} is given {operand.dtype}{list(operand.shape)}"
            raise Error(message, parameter.type.location)
        inputs.append(stored)
    for statement in cell.statements:
        scope.run(statement)
    return Graph(cell.name.text, tuple(inputs), tuple(Output(r.text, scope.values[r.text]) for r in cell.returns))


def _mentions(function: Function) -> list[ValueName]:
    """Of its values, definitions first. A recorded function has locations only where it uses them."""
    used = (item for statement in function.statements for call in statement.calls for item in call.items())
    defined = (name for statement in function.statements for name in statement.results)
    return [*defined, *(item for item in used if isinstance(item, ValueName)), *function.returns]


def _within_limits(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise Error(f"{limits.RANK}, not {len(shape)}")
    if int(product(max(n, 1) for n in shape if isinstance(n, int))) > limits.ELEMENTS.most:
        raise Error(f"{limits.ELEMENTS}, and {list(shape)} has more")
    return shape
