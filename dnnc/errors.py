"""The one exception that users see, and the place in their source that it points at."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dnnc.verbose import printable

_EXCERPT_REACH = 100
_MESSAGE_REACH = 1000


@dataclass(frozen=True)
class Location:
    """A position in a text. `line` and `column` count from 1, and `text` is that line."""

    file: str
    line: int
    column: int
    text: str

    def __str__(self) -> str:
        return f"{printable(self.file)}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        start = max(0, self.column - 1 - _EXCERPT_REACH)
        shown = "".join(c if c.isprintable() else " " for c in self.text[start : self.column + _EXCERPT_REACH])
        return f"  {shown.rstrip()}\n  {' ' * (self.column - 1 - start)}^"


class Error(Exception):
    """A mistake in a program or in a call."""

    __module__ = "dnnc"

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        """A message quotes users' text, which may be long, and may hold a terminal's escape codes."""
        text, reach = self.message, _MESSAGE_REACH
        text = text if len(text) <= 2 * reach else f"{text[:reach]} ... {text[-reach:]}"
        text = "\n".join(map(printable, text.split("\n")))
        return text if self.location is None else f"{self.location}: {text}\n{self.location.excerpt()}"


@contextmanager
def located(location: Location | None) -> Iterator[None]:
    """Gives `location` to an error that has none yet."""
    try:
        yield
    except Error as error:
        error.location = error.location or location
        raise


def unknown(what: str, name: str, known: Iterable[str], location: Location | None = None) -> Error:
    """The error for a name that is not among the known ones, with the closest of them."""
    choices = list(known)
    if close := difflib.get_close_matches(name[:_EXCERPT_REACH], choices, 1):
        hint = f"; did you mean {close[0]!r}?"
    else:
        hint = f"; expected one of: {', '.join(map(repr, choices))}" if 0 < len(choices) <= 16 else ""
    return Error(f"unknown {what} {name!r}{hint}", location)
