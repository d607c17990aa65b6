"""Programs as users write them: functions of statements over primitives. Equality ignores source locations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from dnnc.errors import Error, Location, unknown
from dnnc.ir import limits
from dnnc.ir.dtypes import DType
from dnnc.ir.expr import Expr
from dnnc.ir.layouts import Layout

MAX_RANK = limits.RANK.most


@dataclass(frozen=True)
class Name:
    text: str
    location: Location | None = field(default=None, compare=False, repr=False)


class ValueName(Name):
    """`%x`"""


class FunctionName(Name):
    """`@cell`"""


class Word(Name):
    """A bare word: an option such as `sum`, or the name of a dim."""


Item: TypeAlias = ValueName | FunctionName | Word | Expr | bool | int | float
"""An `Expr` is arithmetic on named dims: `(B * 12)`."""


@dataclass(frozen=True)
class Type:
    """`dtype[dims]{layout} on engine`. What is None was left to the compiler."""

    dtype: DType | None = None
    dims: tuple[int | str, ...] | None = None
    layout: Layout | None = None
    engine: str | None = None
    location: Location | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Argument:
    keyword: str | None
    value: Item | tuple[Item, ...]
    location: Location | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Call:
    op: Word
    arguments: tuple[Argument, ...]

    def items(self) -> Iterator[Item]:
        for argument in self.arguments:
            yield from argument.value if isinstance(argument.value, tuple) else (argument.value,)


@dataclass(frozen=True)
class Statement:
    results: tuple[ValueName, ...]
    calls: tuple[Call, ...]
    """The op, then its post-ops."""
    type: Type = Type()


@dataclass(frozen=True)
class Parameter:
    name: ValueName
    type: Type


@dataclass(frozen=True, repr=False)
class Function:
    name: FunctionName
    parameters: tuple[Parameter, ...]
    statements: tuple[Statement, ...]
    returns: tuple[ValueName, ...]
    module: Module = field(compare=False)

    def __str__(self) -> str:
        from dnnc.ir.printer import print_function  # the printer imports this module first

        return print_function(self)

    def __repr__(self) -> str:
        return f"<dnnc function @{self.name.text}>"

    def callees(self) -> list[str]:
        """One for each use."""
        items = (item for statement in self.statements for call in statement.calls for item in call.items())
        return [item.text for item in items if isinstance(item, FunctionName)]

    def with_callees(self) -> list[Function]:
        """Everything that it takes to print this function, itself last."""
        needed = {f.name.text: f for name in dict.fromkeys(self.callees()) for f in self.module[name].with_callees()}
        return [*needed.values(), self]

    @property
    def dim_names(self) -> list[str]:
        dims = (dim for parameter in self.parameters for dim in parameter.type.dims or ())
        return list(dict.fromkeys(dim for dim in dims if isinstance(dim, str)))


@dataclass(repr=False)
class Module(Mapping[str, Function]):
    """Functions by name. `weights` holds values for parameters, which `dnnc.compile` binds."""

    functions: dict[str, Function] = field(default_factory=dict)
    weights: dict[str, torch.Tensor] = field(default_factory=dict, compare=False)

    def __getitem__(self, name: str) -> Function:
        if name not in self.functions:
            raise unknown("function", str(name), self.functions)
        return self.functions[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.functions.get(name, default)

    def __contains__(self, name: object) -> bool:
        return name in self.functions

    def __iter__(self) -> Iterator[str]:
        return iter(self.functions)

    def __len__(self) -> int:
        return len(self.functions)

    def __str__(self) -> str:
        return "\n".join(map(str, self.functions.values()))

    def __repr__(self) -> str:
        return f"<dnnc module of {', '.join(f'@{name}' for name in self)}>"

    @property
    def entry(self) -> Function:
        """The only function, or else `@main`."""
        if len(self) != 1 and "main" not in self:
            raise Error(f"there are {len(self)} functions and none is @main; pick one of: {', '.join(self)}")
        return self["main" if "main" in self else next(iter(self))]
