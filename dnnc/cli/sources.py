"""From the commands' arguments to problems."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import typer

import dnnc
from dnnc.api.loading import decode, read_bytes
from dnnc.cli.options import Problem
from dnnc.display import progress, track
from dnnc.errors import Error, unknown
from dnnc.frontends import benchdnn
from dnnc.ir import limits
from dnnc.verbose import printable

_MODELS = (".dnn", ".onnx")
_Programs = list[tuple[Path, dnnc.Module]]


@contextlib.contextmanager
def problems(
    sources: Sequence[str], func: str | None, dims: Sequence[str] | None, driver: str | None
) -> Iterator[list[Problem]]:
    """Those of oneDNN's that dnnc refuses are named at once. The others run, and then the exit status is 2."""
    programs, readings = _read(sources, driver)
    if driver is not None and not readings:
        raise Error("--driver is for benchdnn's problems, and there are none")
    if func is not None and not programs:
        raise Error("--func picks a function of a program, and oneDNN's problems have one each")
    found, refused = list(_of_programs(programs, func, dims)), list[Error]()
    for name, reading in readings:
        found += _of_reading(name, reading, refused)
    for error in refused[: None if found else -1]:
        print(f"error: {error}", file=sys.stderr)
    if not found:
        raise refused[-1]
    yield found
    if refused:
        print(f"error: {len(refused)} of {len(refused) + len(found)} problems were refused", file=sys.stderr)
        raise typer.Exit(2)


def is_read(path: Path, sources: Sequence[str | Path], found: Sequence[Problem]) -> bool:
    """Whether it is one of the sources, a file that those include, or their weights."""
    weighted = (x.file for x in found if x.compiled.function.module.weights and not x.replay)
    read = {*sources, *(x.file for x in found), *(file.with_suffix(".safetensors") for file in weighted)}
    return os.path.exists(path) and any(os.path.exists(other) and path.samefile(other) for other in read)


def replayed(problem: benchdnn.Problem) -> Problem:
    replay = benchdnn.translate(problem)
    return Problem(Path(problem.location.file), dnnc.compile(replay.module()), replay.dims, replay)


def _read(sources: Sequence[str], driver: str | None) -> tuple[_Programs, list[tuple[str, benchdnn.Reading]]]:
    """The programs, and what the other sources hold."""
    first, line = sources[0], " ".join(sources)
    if not os.path.exists(first):
        if benchdnn.is_log(first):
            return [], [("the line", benchdnn.read_log("\n".join(sources), "<line>", driver))]
        if re.search(r"(^|\s)-", first) or (driver and re.match(r"[a-z]{0,3}[0-9]+(\w|:|$)", first)):
            return [], [("the line", benchdnn.read_line(line, driver))]
    if options := [source for source in sources if source.startswith("-") and not os.path.exists(source)]:
        raise Error(f"no such option: {options[0]}. benchdnn's options go before a file, with --batch=FILE")
    programs, readings = [], []
    for path in map(Path, sources):
        if path.suffix.lower() in _MODELS:
            programs.append((path, dnnc.load(path)))
        elif benchdnn.is_log(text := decode(data := read_bytes(path, limits.LOG_BYTES), path, errors="replace")):
            # The application's own output lies between the lines, in any encoding.
            readings.append((str(path), benchdnn.read_log(text, str(path), driver)))
        elif re.search(r"\bfunc\s*@", text := decode(data, path)):
            # A pipe can be read only once.
            programs.append((path, dnnc.load(path) if path.is_file() else dnnc.parse(text, str(path))))
        else:
            readings.append((str(path), benchdnn.read_batch(text, path, driver)))
    return programs, readings


def _of_programs(programs: _Programs, func: str | None, dims: Sequence[str] | None) -> Iterator[Problem]:
    sizes = dict(map(_parse_dim, dims or ()))
    functions = [dnnc.compile(module if func is None else module[func.removeprefix("@")]) for _, module in programs]
    known = {name: None for compiled in functions for name in compiled.function.dim_names}
    for name in sizes.keys() - known.keys():
        raise unknown("dim", name, known)
    for (file, _), compiled in zip(programs, functions, strict=True):
        names = [name for name in sizes if name in compiled.function.dim_names]
        limits.PROBLEMS.check(math.prod(len(sizes[name]) for name in names))
        for values in itertools.product(*(sizes[name] for name in names)):
            yield Problem(file, compiled, compiled.bound_dims | dict(zip(names, values, strict=True)))


def _of_reading(name: str, reading: benchdnn.Reading, refused: list[Error]) -> list[Problem]:
    found, invalid, errors = [], list[Error](), list(reading.unread)
    with progress() as bar:
        for problem in track(bar, reading.problems):
            try:
                found.append(replayed(problem))
            except Error as error:
                error.message += f" (in {printable(problem)})" * (not problem.memories and len(reading.problems) > 1)
                (invalid if isinstance(error, benchdnn.Invalid) and not problem.memories else errors).append(error)
    if not found and not errors:
        raise invalid[0] if invalid else Error(f"{name} has no problem: no descriptor, and no primitive that ran")
    causes = Counter(error.message.partition(" (in ")[0] for error in invalid)
    skipped = (f"skipping {count} invalid problem(s), as benchdnn does: {cause}" for cause, count in causes.items())
    for note in (*reading.notes, *skipped):
        print(f"note: {printable(note)}", file=sys.stderr)
    refused += errors
    return found


def _parse_dim(text: str) -> tuple[str, list[int]]:
    if not (parts := re.fullmatch(r"(\w+)=([0-9]{1,18}(?:,[0-9]{1,18})*)", "".join(text.split()).removesuffix(","))):
        raise Error(f"--dim takes NAME=SIZE or NAME=SIZE,SIZE,..., not {text!r}")
    return parts[1], [int(size) for size in parts[2].split(",")]
