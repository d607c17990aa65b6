"""A problem's options, which remember what was read: whatever is left at the end was not honoured."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import TypeVar

from dnnc.errors import Error, unknown
from dnnc.frontends.benchdnn.problem import Invalid, Problem

_T = TypeVar("_T")
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


def integer(text: str, what: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        raise Error(f"{what} must be an integer, not {text!r}")
    return int(text)


def real(text: str, what: str) -> float:
    try:
        if not math.isnan(number := float(text)):
            return number
    except ValueError:
        pass
    raise Error(f"{what} must be a number, not {text!r}")


class Options:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._read: set[str] = set()

    def text(self, name: str, default: str = "") -> str:
        self._read.add(name)
        return self.problem.options.get(name, default)

    def integer(self, name: str, default: int = 0) -> int:
        return integer(self.text(name, str(default)), f"--{name}")

    def real(self, name: str, default: float = 0) -> float:
        return real(self.text(name, str(default)), f"--{name}")

    def flag(self, name: str, default: bool = False) -> bool:
        return self.choice(name, _FLAGS, str(default))

    def choice(self, name: str, meanings: Mapping[str, _T], default: str, prefix: str = "") -> _T:
        """In either case. oneDNN's own names for algorithms have a `prefix`."""
        value = self.text(name, default)
        if (key := value.lower().removeprefix(prefix)) not in meanings:
            raise Error(f"dnnc cannot honour --{name}={value}: {unknown('value', key, meanings).message}")
        return meanings[key]

    def each(self, name: str, default: str, count: int, rest: str | None = None) -> list[str]:
        """A value for each of several tensors, joined by `:`. Those left off are `rest`, or else one serves all."""
        values = self.text(name, default).split(":")
        if len(values) > count or (rest is None and len(values) not in (1, count)):
            raise Error(f"--{name} needs 1 or {count} values, not {len(values)}")
        return values + [values[0] if rest is None else rest] * (count - len(values))

    def direction(self, backward: str = "D", default: str = "FWD_D", name: str = "dir") -> Direction:
        """`backward` has the endings of the driver's `BWD_` directions."""
        known = ("FWD_B", "FWD_D", "FWD_I", "BWD_D", "BWD_W", "BWD_WB", "BWD_DW")
        found = self.choice(name, {x.lower(): Direction(x) for x in known}, default)
        if not found.is_forward and found[4:] not in backward.split():
            raise Invalid(f"{self.problem.driver} has no such direction as {found}")
        return found

    def letters(self, name: str, known: str) -> str:
        if extra := set(given := self.text(name)) - set(known):
            raise Error(f"dnnc cannot honour {min(extra)!r} in --{name}={given}; it knows {', '.join(known)}")
        return given

    def require_all_read(self) -> None:
        if left := [f"--{name}={value}" for name, value in self.problem.options.items() if name not in self._read]:
            raise Error(f"dnnc cannot honour {' or '.join(left)} in this {self.problem.driver} problem")


class Direction(str):
    @property
    def is_forward(self) -> bool:
        return self.startswith("FWD")

    def has(self, letter: str) -> bool:
        """D for data, W for weights, B for a bias, and I for inference."""
        return letter in self[4:]
