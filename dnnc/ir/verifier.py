"""Checks a module's names and arguments. Types and shapes are checked where they are inferred, in expansion."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from dnnc.errors import Error, located, unknown
from dnnc.ir import limits
from dnnc.ir.expr import Expr
from dnnc.ir.program import Argument, Function, FunctionName, Module, Name, Statement, ValueName, Word
from dnnc.ir.signature import Primitive

Primitives: TypeAlias = Mapping[str, Primitive]

PIPED = ValueName("")
"""Stands for the value that `|>` hands on."""


def arguments_of(statement: Statement, position: int) -> tuple[Argument, ...]:
    call = statement.calls[position]
    return (Argument(None, PIPED, call.op.location), *call.arguments) if position else call.arguments


def verify(module: Module, primitives: Primitives) -> None:
    for function in module.values():
        _verify_function(function, primitives)
    callees = {name: function.callees() for name, function in module.items()}
    ops = {name: sum(len(statement.calls) for statement in function.statements) for name, function in module.items()}
    limits.OPS.check(sum(limits.check_calls(ops, callees, lambda name: module[name].name.location).values()))


def _verify_function(function: Function, primitives: Primitives) -> None:
    values: set[str] = set()
    scopes = {
        ValueName: ("value", values),
        FunctionName: ("function", function.module),
        Word: ("dim", function.dim_names),
    }

    def define(name: ValueName) -> None:
        if name.text in values:
            raise Error(f"value {name.text!r} is defined twice", name.location)
        values.add(name.text)

    def resolve(item: Name | Expr) -> int:
        """Any size will do for checking the arguments."""
        for name in [Word(symbol.name) for symbol in item.variables] if isinstance(item, Expr) else [item]:
            what, known = scopes[type(name)]
            if name is not PIPED and name.text not in known:
                raise unknown(what, name.text, sorted(known), name.location)
        return 1

    for parameter in function.parameters:
        if parameter.type.dtype is None or parameter.type.dims is None:
            raise Error("a parameter needs a dtype and dims, as in f32[B, 8] or f32[]", parameter.type.location)
        define(parameter.name)
    for statement in function.statements:
        for position, call in enumerate(statement.calls):
            with located(call.op.location):
                if call.op.text not in primitives:
                    raise unknown("op", call.op.text, primitives)
                primitives[call.op.text].bind(arguments_of(statement, position), resolve)
        for dim in statement.type.dims or ():
            if isinstance(dim, str):
                resolve(Word(dim, statement.type.location))
        for result in statement.results:
            define(result)
    for result in function.returns:
        resolve(result)
