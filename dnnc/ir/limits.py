"""How large an input may be. Each is far above what real models need, and docs/language.md lists them."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from dnnc.errors import Error, Location

_Key = TypeVar("_Key")


class Limit(NamedTuple):
    most: int
    rule: str
    """With `{}` for the amount."""
    spelled: str = ""

    def __str__(self) -> str:
        return self.rule.format(self.spelled or f"{self.most:,}")

    def check(self, count: int, location: Location | None = None) -> None:
        if count > self.most:
            raise Error(str(self), location)


TEXT_BYTES = Limit(16 << 20, "a program, or a batch file with all that it includes, is at most {}", "16 MiB")
WINNERS_BYTES = Limit(16 << 20, "a file of winners is at most {}", "16 MiB")
LOG_BYTES = Limit(1 << 30, "a log is at most {}, and a program or a batch file less", "1 GiB")
MODEL_BYTES = Limit(2 << 30, "an ONNX file, or a sparse tensor when filled in, is at most {}", "2 GiB")

OPS = Limit(200_000, "a module has at most {} ops, with its loops and calls written out")
NESTING = Limit(32, "functions, batch files and a formula's divisions nest at most {} deep")
UNROLLED = Limit(1024, "dnnc unrolls a loop or a stack of layers, and so takes at most {} trips or layers")
FORMULA_NAMES = Limit(4096, "a formula has at most {} names when it is multiplied out")
FORMULA_DEGREE = Limit(64, "a term of a formula has at most {} factors")
FORMULA_TERMS = Limit(16_384, "arithmetic on named dims multiplies at most {} pairs of terms")
FOLDED_ELEMENTS = Limit(16_384, "a value that shapes the graph has at most {} elements")
FOLDING_STEPS = Limit(262_144, "a value that shapes the graph is found in at most {} steps")

RANK = Limit(12, "a tensor has at most {} dims")
ELEMENTS = Limit(2**40, "a tensor has at most {} elements", "2^40")
BLOCKS = Limit(12, "a layout has at most {} blocks")

PROBLEMS = Limit(1_000_000, "lists of options or of sizes expand to at most {} problems")
INCLUDES = Limit(10_000, "--batch is followed at most {} times")


def check_calls(
    ops: Mapping[_Key, int], calls: Mapping[_Key, Sequence[_Key]], where: Callable[[_Key], Location | None]
) -> dict[_Key, int]:
    """From each function's own ops, and a callee for each of its calls. Gives their ops with the calls written out."""
    try:
        order = list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise Error(f"functions may not recur: {' -> '.join(map(repr, cycle))}", where(cycle[0])) from None
    totals, depths = dict[_Key, int](), dict[_Key, int]()
    for name in order:
        totals[name] = ops[name] + sum(totals[callee] for callee in calls[name])
        depths[name] = max((1 + depths[callee] for callee in calls[name]), default=0)
        NESTING.check(depths[name], where(name))
        OPS.check(totals[name], where(name))
    return totals
