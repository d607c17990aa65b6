"""benchdnn's command lines and batch files. Options hold until they are set again, and each may list several values."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from dnnc.api.loading import read_text
from dnnc.errors import Error, Location, located, unknown
from dnnc.frontends.benchdnn.drivers import DRIVERS, require_driver
from dnnc.frontends.benchdnn.problem import Problem, Reading
from dnnc.ir import limits

_OTHER_DRIVERS = ("brgemm", "gated_mlp", "graph", "sdpa", "self", "zeropad")
_OLDER_NAMES = {"bia_dt": "bia-dt"}
_OF_THE_HARNESS = (
    *("attr-same-pd-check", "buffer-prefix", "canonical", "check-ref-impl", "cold-cache", "cpu-isa-hints", "ctx-exe"),
    *("ctx-init", "engine", "execution-mode", "fast-ref", "fix-times-per-prb", "global-impl", "global-skip-impl"),
    *("impl", "max-ms-per-prb", "mem-check", "memory-kind", "mode", "mode-modifier", "num-streams", "perf-template"),
    *("repeats-per-prb", "skip-impl", "start", "stream-kind", "summary", "verbose"),
)
"""They say how benchdnn itself runs, times and reports."""


def read_line(line: str, driver: str | None = None) -> Reading:
    """benchdnn's arguments, with or without its own name before them."""
    reader = _Reader(driver)
    reader.read(re.sub(r"^\s*\S*\bbenchdnn(\.exe)?\s", "", line), "<line>", [])
    return reader.reading


def read_batch(text: str, path: Path, driver: str | None = None) -> Reading:
    """The files that it includes lie beside `path`."""
    reader = _Reader(driver)
    reader.read(text, str(path), [path])
    return reader.reading


class _Reader:
    def __init__(self, driver: str | None) -> None:
        self.reading = Reading()
        self._driver = driver and require_driver(driver)
        self._settings: dict[str | None, dict[str, str]] = defaultdict(dict)
        self._includes = self._characters = self._combinations = 0

    def _include(self, path: Path, including: list[Path]) -> None:
        if len(including) > limits.NESTING.most:
            raise Error(f"{limits.NESTING}: {path} may include itself")
        self._includes += 1
        limits.INCLUDES.check(self._includes)
        self.read(read_text(path), str(path), [*including, path])

    def read(self, text: str, file: str, including: list[Path]) -> None:
        self._characters += len(text)
        limits.TEXT_BYTES.check(self._characters)
        for word, location in _words(text, file):
            with located(location):
                name, has_value, value = re.sub(r"^-v([0-9]+)$", r"--verbose=\1", word).partition("=")
                if not word.startswith("-"):
                    self._expand(word, location)
                elif name == "--batch" and has_value:
                    beside = [path.parent / value for path in including[::-1]]
                    self._include(next(filter(os.path.isfile, beside), Path(value)), including)
                elif has_value:
                    self._set(name.removeprefix("--"), value.strip("'\""))
                elif name == "--reset":
                    self._settings[self._driver].clear()
                elif name.removeprefix("--") in (*DRIVERS, *_OTHER_DRIVERS):
                    self._driver = require_driver(name.removeprefix("--"))
                else:
                    raise unknown("option", word, ["--reset", *(f"--{driver}" for driver in DRIVERS)])

    def _set(self, name: str, values: str) -> None:
        if name == "allow-enum-tags-only" or (name, values) == ("engine", "gpu"):
            return  # dnnc takes any tag, and runs on the GPU
        if name in _OF_THE_HARNESS:
            self.reading.notes[f"--{name} steers benchdnn's own run, and has no effect in dnnc"] = None
        else:
            self._settings[self._require_driver()][_OLDER_NAMES.get(name, name)] = values

    def _expand(self, descriptor: str, location: Location) -> None:
        driver = self._require_driver()
        lists = {name: values.split(",") for name, values in self._settings[driver].items() if name != "match"}
        pattern = self._settings[driver].get("match", "")
        self._combinations += math.prod(map(len, lists.values()))
        limits.PROBLEMS.check(self._combinations)
        for values in itertools.product(*lists.values()):
            options = {name: value for name, value in zip(lists, values, strict=True) if value}
            problem = Problem(driver, options, descriptor, location)
            try:
                if re.search(pattern, str(problem)):
                    self.reading.problems.append(problem)
            except (re.error, OverflowError, RecursionError) as error:
                raise Error(f"--match={pattern} is not a regular expression: {error}") from None

    def _require_driver(self) -> str:
        if self._driver is None:
            raise Error("no driver is named: start with one such as --conv, or give --driver conv")
        return self._driver


def _words(text: str, file: str) -> Iterator[tuple[str, Location]]:
    """A word that starts with `#` ends its line. A backslash joins a list with its next word."""
    word, start = "", None
    for number, line in enumerate(text.split("\n"), 1):
        for found in itertools.takewhile(lambda found: found[0][0] != "#", re.finditer(r"\S+(?:\s+\\(?!\S))?", line)):
            start = start or Location(file, number, found.start() + 1, line)
            piece = found[0].removesuffix("\\").rstrip()
            word += piece
            if not found[0].endswith(f"{piece}\\") and not (found[0].endswith("\\") and piece.endswith((",", "+"))):
                yield word, start
                word, start = "", None
    if word and start:
        yield word, start
