"""The table of primitives that the parser, the expansion and `dnnc.ops` share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from dnnc.ir.graph import Node
from dnnc.ir.signature import Primitive, ResultType

_Definition = TypeVar("_Definition", bound=Callable[..., Node | tuple[Node, ...]])

PRIMITIVES: dict[str, Primitive] = {}


def primitive(define: _Definition) -> _Definition:
    """Registers a function under its own name, less a trailing underscore."""
    return primitive_of_type(None)(define)


def primitive_of_type(result_dtype: ResultType | None) -> Callable[[_Definition], _Definition]:
    def register(define: _Definition) -> _Definition:
        name = define.__name__.rstrip("_")
        PRIMITIVES[name] = Primitive(name, define, result_dtype)
        return define

    return register
