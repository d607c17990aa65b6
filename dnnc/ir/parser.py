"""Text to a module."""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import lark
from lark import Token

from dnnc.errors import Error, Location, located, unknown
from dnnc.ir import limits, program
from dnnc.ir.dtypes import DTYPES
from dnnc.ir.expr import Size, Symbol, of, terms, within_limits
from dnnc.ir.layouts import parse_layout
from dnnc.ir.program import MAX_RANK, FunctionName, Item, Module, Type, ValueName, Word
from dnnc.ir.verifier import Primitives, verify

_T = TypeVar("_T")
_LITERAL_WORDS = {"true": True, "false": False, "inf": float("inf"), "nan": float("nan")}
_TERMINALS = {
    "VALUE": "a %value",
    "FUNCTION": "an @function",
    "WORD": "a name",
    "NUMBER": "a number",
    "ENGINE": "an engine",
    "DIGITS": "an integer",
    "SIGN": "'+' or '-'",
    "TIMES": "'*' or '/' or '%'",
    "$END": "the end of the text",
}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv, "%": operator.mod}
_OP = re.compile(r"[=>]\s*+\w++\s*+\(")


class _Formula(NamedTuple):
    bracket: Token
    size: Size


def parse_module(text: str, file: str, primitives: Primitives) -> Module:
    with located(Location(file, 1, 1, text[:80].partition("\n")[0])):
        limits.TEXT_BYTES.check(len(text))
        limits.OPS.check(_OP.subn("", text)[1])  # parsing so many would take most of a minute
    module: Module = _parse(text, file, "module")
    verify(module, primitives)
    return module


def parse_type(text: str) -> Type:
    parsed: Type = _parse(text, "<type>", "type")
    return parsed


def parse_engine(name: str) -> str | None:
    """`cpu` or `cuda:N`; None for the GPU that the call runs on."""
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise unknown("engine", name, ["cpu", "cuda", "cuda:1"])
    return None if name == "cuda" else name


@cache
def _parser() -> lark.Lark:
    return lark.Lark.open("grammar.lark", rel_to=__file__, parser="lalr", start=["module", "type"])


def _parse(text: str, file: str, start: str) -> Any:
    builder = _Builder(file, text.split("\n"))
    try:
        return builder.transform(_parser().parse(text, start))
    except lark.exceptions.VisitError as error:
        raise error.orig_exc from None
    except (lark.UnexpectedCharacters, lark.UnexpectedToken) as error:
        raise _syntax_error(error, builder) from None


def _syntax_error(error: lark.UnexpectedCharacters | lark.UnexpectedToken, builder: _Builder) -> Error:
    line, column = error.line, error.column
    if isinstance(error, lark.UnexpectedCharacters):
        found = repr(error.char)
    elif error.token.type == "$END":
        found, line, column = "end of text", error.token.end_line or 1, error.token.end_column or 1
    else:
        found = repr(error.token[:40])
    names = error.interactive_parser.accepts()
    expected = sorted(_TERMINALS.get(name) or repr(_parser().get_terminal(name).pattern.value) for name in names)
    return Error(f"unexpected {found}; expected {' or '.join(expected)}", builder.location(line, column))


@lark.v_args(inline=True)
class _Builder(lark.visitors.Transformer_NonRecursive[Token, Any]):
    def __init__(self, file: str, lines: list[str]) -> None:
        super().__init__(visit_tokens=False)
        self.file, self.lines, self.result = file, lines, Module()

    def location(self, line: int, column: int) -> Location:
        return Location(self.file, line, column, self.lines[line - 1])

    def where(self, token: Token) -> Location:
        return self.location(token.line or 1, token.column or 1)

    def name(self, kind: Callable[[str, Location], _T], token: Token) -> _T:
        text = json.loads(token[1:]) if token[1] == '"' else token[1:]
        if not text.isascii() and re.search(r"[\ud800-\udfff]", text):
            raise Error("a name is Unicode text, and this has half of a surrogate pair", self.where(token))
        return kind(text, self.where(token))

    def item(self, token: Token | _Formula) -> Item:
        if isinstance(token, _Formula):
            return token.size
        if token.type == "NUMBER":
            return int(token) if re.fullmatch(r"[-+]?[0-9]{1,19}", token) else float(token)
        if token.type == "WORD":
            return _LITERAL_WORDS[token] if token in _LITERAL_WORDS else Word(str(token), self.where(token))
        return self.name(ValueName, token) if token.type == "VALUE" else self.name(FunctionName, token)

    def module(self, *functions: program.Function) -> Module:
        for function in functions:
            if function.name.text in self.result:
                raise Error(f"function {function.name.text!r} is defined twice", function.name.location)
            self.result.functions[function.name.text] = function
        return self.result

    def function(self, name: Token, parameters: Any, statements: Any, returns: Any) -> program.Function:
        return program.Function(self.name(FunctionName, name), parameters, statements, returns, self.result)

    def parameter(self, name: Token, declared: Type) -> program.Parameter:
        return program.Parameter(self.name(ValueName, name), declared)

    def _sequence(self, *children: _T) -> tuple[_T, ...]:
        return children

    parameters = statements = calls = _sequence

    def values(self, *names: Token) -> tuple[ValueName, ...]:
        return tuple(self.name(ValueName, name) for name in names)

    def statement(self, results: Any, calls: Any, declared: Type | None) -> program.Statement:
        return program.Statement(results, calls, declared or Type())

    def call(self, op: Token, *arguments: program.Argument) -> program.Call:
        return program.Call(Word(str(op), self.where(op)), arguments)

    def items(self, *tokens: Token) -> tuple[Token, ...]:
        return tokens

    def formula(self, bracket: Token, size: Size) -> _Formula:
        return _Formula(bracket, size)

    def arithmetic(self, left: Size, op: Token, right: Size) -> Any:
        if op in "/%" and isinstance(right, int) and right < 1:
            raise Error(f"a size is divided only by 1 or more, not by {right}", self.where(op))
        with located(self.where(op)):
            size = within_limits(_ARITHMETIC[op](left, right))
            if any(abs(number) >> 64 for number in terms(size).values()):
                raise Error("a formula's numbers must fit in 64 bits")
            return size

    def signed(self, sign: Token, size: Size) -> Any:
        return self.arithmetic(0, sign, size)

    def symbol(self, name: Token) -> Size:
        return of(Symbol(str(name)))

    def count(self, digits: Token) -> int:
        return int(digits)

    def positional(self, value: Token | _Formula | tuple[Token, ...]) -> program.Argument:
        if isinstance(value, Token | _Formula):
            return program.Argument(None, self.item(value), self.where(value if isinstance(value, Token) else value[0]))
        return program.Argument(None, tuple(map(self.item, value[1:])), self.where(value[0]))

    def named(self, keyword: Token, value: Token | tuple[Token, ...]) -> program.Argument:
        return program.Argument(str(keyword), self.positional(value).value, self.where(keyword))

    def type(self, *parts: tuple[str, Any, Token]) -> Type:
        return Type(**{part: value for part, value, _ in parts}, location=self.where(parts[0][2]))

    def dtype(self, name: Token) -> tuple[str, Any, Token]:
        if name not in DTYPES:
            raise unknown("dtype", str(name), DTYPES, self.where(name))
        return "dtype", DTYPES[name], name

    def dims(self, bracket: Token, *tokens: Token) -> tuple[str, Any, Token]:
        if len(tokens) > MAX_RANK:
            raise Error(f"{limits.RANK}, not {len(tokens)}", self.where(bracket))
        dims = list(map(self.item, tokens))
        for token, dim in zip(tokens, dims, strict=True):
            if not isinstance(dim, Word) and (type(dim) is not int or dim < 0):
                raise Error(f"a dim is a name or an integer from 0 up, not {token[:40]}", self.where(token))
        return "dims", tuple(dim.text if isinstance(dim, Word) else dim for dim in dims), bracket

    def layout(self, tag: Token) -> tuple[str, Any, Token]:
        with located(self.where(tag)):
            return "layout", parse_layout(str(tag)), tag

    def engine(self, name: Token) -> tuple[str, Any, Token]:
        with located(self.where(name)):
            return "engine", parse_engine(str(name)), name
