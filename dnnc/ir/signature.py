"""A primitive's Python signature is its signature in the language: this matches arguments to it."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from dnnc.errors import Error, located, unknown
from dnnc.ir.dtypes import DType
from dnnc.ir.expr import Expr, as_extent
from dnnc.ir.graph import Graph, Node
from dnnc.ir.maps import as_node, size_as_node
from dnnc.ir.printer import print_item
from dnnc.ir.program import Argument, FunctionName, Item, Name, ValueName, Word

Cell = Callable[[Sequence[Node]], Graph]
"""An `@function` argument: gives the function's graph for operands like these."""

Resolve = Callable[[Name | Expr], Any]

ResultType = Callable[[dict[str, Any], Node], DType | None]
"""From the arguments and the first result, the default dtype; None for that of the first tensor operand."""

_DESCRIPTIONS: dict[Any, str] = {
    Node: "a tensor or a number",
    Cell: "an @function",
    Expr: "a dim's name",
    int: "an integer",
    float: "a number",
    bool: "true or false",
}


@dataclass(frozen=True)
class Primitive:
    name: str
    define: Callable[..., Node | tuple[Node, ...]]
    result_dtype: ResultType | None = None

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.define, eval_str=True)

    @property
    def results(self) -> int:
        return len(typing.get_args(self.signature.return_annotation)) or 1

    @cached_property
    def variadic(self) -> str | None:
        """The parameter that takes all the operands, if there is one."""
        return next((name for name, p in self.signature.parameters.items() if p.kind is p.VAR_POSITIONAL), None)

    def expand(self, arguments: Mapping[str, Any]) -> tuple[Node, ...]:
        """The results, from what `bind` gave."""
        named = {name: value for name, value in arguments.items() if name != self.variadic}
        returned = self.define(*arguments.get(self.variadic or "", ()), **named)
        return returned if isinstance(returned, tuple) else (returned,)

    def bind(self, arguments: Sequence[Argument], resolve: Resolve) -> dict[str, Any]:
        """The Python arguments by name. `resolve` gives what a value, a function or a dim's name stands for."""
        parameters = self.signature.parameters
        unfilled = iter(parameters)
        bound: dict[str, Any] = {}
        for argument in arguments:
            with located(argument.location):
                name = argument.keyword or self.variadic or next(unfilled, None)
                if name is None:
                    raise Error(f"too many arguments: {self.name} takes {', '.join(parameters)}")
                if name not in parameters:
                    raise unknown(f"argument of {self.name}", name, parameters)
                if name == self.variadic:
                    more = _convert(argument.value, Sequence[Node], f"{self.name}'s {name}", resolve)
                    bound[name] = bound.get(name, ()) + more
                    continue
                if name in bound:
                    raise Error(f"{self.name} is given {name!r} twice")
                bound[name] = _convert(argument.value, parameters[name].annotation, f"{self.name}'s {name}", resolve)
        if missing := [name for name, p in parameters.items() if name not in bound and p.default is p.empty]:
            raise Error(f"{self.name} needs {' and '.join(map(repr, missing))}")
        return bound


def _convert(value: Item | tuple[Item, ...], annotation: Any, what: str, resolve: Resolve) -> Any:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    options = (
        [option for option in typing.get_args(annotation) if option is not type(None)] if is_union else [annotation]
    )
    for option in options:
        origin, inner = typing.get_origin(option), typing.get_args(option)
        if origin is Sequence:
            items = value if isinstance(value, tuple) else (value,)
            return tuple(_convert(item, inner[0], f"each of {what}", resolve) for item in items)
        if origin is Literal and isinstance(value, Word):
            if value.text not in inner:
                raise unknown(what.rpartition(" ")[2], value.text, inner, value.location)
            return value.text
        if isinstance(value, Name):
            if option == {ValueName: Node, FunctionName: Cell, Word: Expr}[type(value)]:
                return resolve(value)
        elif isinstance(value, Expr):
            if option in (Expr, Node):
                return (as_extent if option is Expr else size_as_node)(resolve(value))
        elif not isinstance(value, tuple):
            if option is Node:
                return as_node(value)
            if type(value) is option or (option is float and type(value) is int):
                return value
    raise Error(f"{what} must be {' or '.join(map(_describe, options))}, not {print_item(value)}")


def _describe(option: Any) -> str:
    return _DESCRIPTIONS.get(option) or f"one of {', '.join(typing.get_args(option))}"
