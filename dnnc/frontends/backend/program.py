"""Makes a function of a region's statements: drops the unread ones, and says what is to lie in memory, and how."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from dnnc.ir.dtypes import BOOL
from dnnc.ir.layouts import Layout, parse_layout
from dnnc.ir.program import (
    Argument,
    Call,
    Function,
    FunctionName,
    Module,
    Parameter,
    Statement,
    Type,
    ValueName,
    Word,
)
from dnnc.passes.expand import Scope

PLACE = Parameter(ValueName("place"), Type(BOOL, (0,)))
"""An empty tensor, which tells a program with no others where to run."""

_VIEWS = {"reshape", "transpose", "slice", "broadcast", "pad"}
_CONVOLUTIONS = {"conv", "deconv"}
_STREAMING = {"batch_norm", "layer_norm", "rms_norm", "group_norm", "log_softmax"}


class Draft:
    def __init__(self, parameters: Sequence[Parameter], statements: Sequence[Statement], scope: Scope) -> None:
        self._parameters, self._statements, self._values = parameters, list(statements), scope.values
        self._makers = {name: statement for statement in statements for name in statement.results}

    def finish(self, name: str, results: Sequence[tuple[ValueName, Layout | None]], takes_gradients: bool) -> Function:
        returns = [self._result(value, layout, at) for at, (value, layout) in enumerate(results)]
        self._statements = _needed(self._statements, returns)
        returns += self._store_factors()
        if takes_gradients:
            self._save(self._worth_saving())
        read = {operand for statement in self._statements for operand in operands(statement)}
        # The backward pass finds the gradients in this order, and can then free each layer's cotangents early.
        parameters = [p for p in self._with_images_channels_last() if p.name in read or _has_a_named_dim(p)][::-1]
        return Function(
            FunctionName(name), tuple(parameters or [PLACE]), tuple(self._statements), tuple(returns), Module()
        )

    def _result(self, value: ValueName, layout: Layout | None, position: int) -> ValueName:
        name = ValueName(f"{value.text}.0.{position}")
        self._statements.append(_statement(name, "reorder", value, layout))
        return name

    def _with_images_channels_last(self) -> Iterator[Parameter]:
        """A convolution's result lies as its image does. So for a network, one copy of its input sets all layouts."""
        images = [next(operands(statement)) for statement in self._statements if _op(statement) in _CONVOLUTIONS]
        for parameter in self._parameters:
            layout = parameter.type.layout
            if parameter.name in images and images[1:] and layout and layout.order[-1] != 1:
                parameter = replace(parameter, type=replace(parameter.type, layout=_channels_last(len(layout.order))))
            yield parameter

    def _store_factors(self) -> list[ValueName]:
        """Further results. Tensor cores read a factor best straight from memory, and an image with its channels last.

        A convolution's result lies as its image does, so only those that follow no other convolution need a layout.
        """
        stored: dict[ValueName, Layout | None] = {}
        convolved: set[ValueName] = set()
        for statement in self._statements:
            is_convolution = _op(statement) in _CONVOLUTIONS
            if is_convolution or not convolved.isdisjoint(operands(statement)):
                convolved.update(statement.results)
            for factor in map(self._behind_views, self._factors(statement)):
                if factor in self._makers and factor not in convolved and self._is_a_cast_of_an_input(factor):
                    rank = self._values[factor.text].rank
                    stored[factor] = _channels_last(rank) if is_convolution and rank > 2 else None
        for at, statement in enumerate(self._statements):
            if statement.results[0] in stored:
                self._statements[at] = replace(
                    statement, type=replace(statement.type, layout=stored[statement.results[0]])
                )
        return list(stored)

    def _is_a_cast_of_an_input(self, name: ValueName) -> bool:
        maker = self._makers[name]
        return _op(maker) == "reorder" and all(self._behind_views(x) not in self._makers for x in operands(maker))

    def _factors(self, statement: Statement) -> list[ValueName]:
        """Of a layer's product. Those of a stack of products may be attention's, which are never stored."""
        factors = list(operands(statement))
        is_linear = _op(statement) == "matmul" and self._values[factors[1].text].rank == 2
        return factors if is_linear or _op(statement) in _CONVOLUTIONS else []

    def _worth_saving(self) -> set[ValueName]:
        """What the forward pass stores anyway. Else the backward pass would go back along whole chains of residuals."""
        saved: set[ValueName] = set()
        later: set[ValueName] = set()
        for statement in self._statements:
            if self._factors(statement) or not later.isdisjoint(operands(statement)):
                later.update(statement.results)
            saved.update(map(self._behind_views, self._factors(statement)))
            if _op(statement) in _STREAMING:
                saved.add(self._narrowest(next(operands(statement))))
            if statement.results[0] in later and self._is_a_residual(statement):
                saved.update(statement.results)
        computed = (name for name in saved if name in self._makers and _op(self._makers[name]) != "save")
        return {name for name in computed if self._values[name.text].dtype.is_float}

    def _narrowest(self, name: ValueName) -> ValueName:
        """Behind views, and casts that lose nothing."""
        while (name := self._behind_views(name)) in self._makers and _op(self._makers[name]) == "reorder":
            source = next(operands(self._makers[name]), name)
            if source == name or not self._values[name.text].dtype.holds(self._values[source.text].dtype):
                break
            name = source
        return name

    def _is_a_residual(self, statement: Statement) -> bool:
        if _op(statement) != "add":
            return False
        shapes = [self._values[name.text].shape for name in (*statement.results, *operands(statement))]
        return shapes == shapes[:1] * 3

    def _save(self, names: set[ValueName]) -> None:
        statements = []
        for statement in self._statements:
            if (name := statement.results[0]) in names:
                unsaved = ValueName(f"{name.text}.0")
                statements.append(replace(statement, results=(unsaved, *statement.results[1:])))
                statement = _statement(name, "save", unsaved, statement.type.layout)
            statements.append(statement)
        self._statements = statements

    def _behind_views(self, name: ValueName) -> ValueName:
        while name in self._makers and _op(maker := self._makers[name]) in _VIEWS:
            name = next(operands(maker), ValueName(""))
        return name


def differentiable_inputs(function: Function) -> set[ValueName]:
    """Those that a result depends on, other than through `detach`, a comparison or a random draw."""
    stops = {"detach", "random", "eq", "ne", "lt", "le", "gt", "ge"}
    statements = _needed(function.statements, function.returns, lambda statement: _op(statement) not in stops)
    return {operand for statement in statements for operand in operands(statement)}


def operands(statement: Statement) -> Iterator[ValueName]:
    return (item for call in statement.calls for item in call.items() if isinstance(item, ValueName))


def _needed(
    statements: Sequence[Statement], results: Iterable[ValueName], counts: Callable[[Statement], bool] = bool
) -> list[Statement]:
    wanted, needed = set(results), []
    for statement in reversed(statements):
        if not wanted.isdisjoint(statement.results) and counts(statement):
            needed.append(statement)
            wanted.update(operands(statement))
    return needed[::-1]


def _op(statement: Statement) -> str:
    return statement.calls[0].op.text


def _statement(result: ValueName, op: str, operand: ValueName, layout: Layout | None) -> Statement:
    return Statement((result,), (Call(Word(op), (Argument(None, operand),)),), Type(layout=layout))


def _has_a_named_dim(parameter: Parameter) -> bool:
    return any(isinstance(dim, str) for dim in parameter.type.dims or ())


def _channels_last(rank: int) -> Layout:
    return parse_layout(f"a{'cde'[: rank - 2]}b")
