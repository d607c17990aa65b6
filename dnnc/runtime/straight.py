"""Straight-line Python for the call path, where loops over tensors and kernels would cost more than the launches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any


def define(parameters: str, body: Iterable[str], names: Mapping[str, object]) -> Callable[..., Any]:
    """A function that sees `names`. All that varies belongs in those, so that the text is compiled once."""
    scope: dict[str, Any] = dict(names)
    exec(_compiled("\n    ".join([f"def function({parameters}):", *body])), scope)
    return scope.pop("function")  # type: ignore[no-any-return]


def listed(stem: str, numbers: Iterable[int]) -> str:
    """`x0, x1, `"""
    return "".join(f"{stem}{number}, " for number in numbers)


@lru_cache(1024)
def _compiled(text: str) -> CodeType:
    return compile(text, "<dnnc call>", "exec")
