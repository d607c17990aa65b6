"""Starts a pipelined loop's loads sooner than Triton does, by reordering its TTGIR.

Triton starts them last in a step. With two stages the next step then waits for them at once, though their buffers have
been free since the last products ended.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from typing import Any

from triton._C.libtriton import ir as mlir

_LOOP = re.compile(
    r"^(?P<head>(?P<indent> +)[^\n]*scf\.for [^\n]*\n)(?P<body>.*?)"
    r"(?P<tail>^(?P=indent)  scf\.yield[^\n]*\n(?P=indent)\} \{tt\.num_stages = (?P<stages>\d+))",
    re.MULTILINE | re.DOTALL,
)
_VALUE = re.compile(r"%[\w.$-]+")
_SLOT = re.compile(r"(%\S+) = ttg\.memdesc_index \S+ : !ttg\.memdesc<(\d+)x")


def load_early(module: Any) -> Any:
    with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:
        file.write(reordered(str(module)))
        file.flush()
        parsed = mlir.parse_mlir_module(file.name, module.context)
    parsed.context = module.context
    return parsed


def reordered(ttgir: str) -> str:
    """A loop is left as it is unless all its products end within a step."""

    def loop(found: re.Match[str]) -> str:
        body = _step(found["body"].splitlines(keepends=True), int(found["stages"]))
        return found["head"] + "".join(body) + found["tail"]

    return _LOOP.sub(loop, ttgir)


def _step(lines: list[str], stages: int) -> list[str]:
    products = _places(lines, "ttng.warp_group_dot")
    if not products or "pendings = 0" not in lines[products[-1]] or _places(lines, "scf."):
        return lines
    # A ring of fewer buffers than stages refills the one that this step reads.
    refilled = {slot for slot, count in _SLOT.findall("".join(lines[: products[-1]])) if int(count) < stages}
    readers = [at for at, line in enumerate(lines) if refilled.intersection(_VALUE.findall(line)[1:])]
    start = max([products[0], *readers, *_places(lines, "ttg.async_wait")]) + 1
    moved = _sources(lines, _places(lines, "ttg.async_commit_group"), start)
    is_safe = all(at > products[-1] and "({" not in lines[at] and "})" not in lines[at] for at in moved)
    if not is_safe or not set(readers) <= set(_places(lines, "ttg.local_load")):
        return lines
    return [lines[at] for at in dict.fromkeys([*range(start), *moved, *range(len(lines))])]


def _places(lines: Sequence[str], op: str) -> list[int]:
    return [at for at, line in enumerate(lines) if op in line]


def _sources(lines: Sequence[str], roots: Sequence[int], start: int) -> list[int]:
    """These lines, and those from `start` on that they depend on."""
    found, wanted = [], set[str]()
    for at in reversed(range(start, len(lines))):
        values = _VALUE.findall(lines[at])
        if at in roots or wanted.intersection(values[:1]):
            found.append(at)
            wanted.update(values)
    return found[::-1]
