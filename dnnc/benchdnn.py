"""oneDNN's problems as dnnc's programs."""

from __future__ import annotations

import warnings

from dnnc.errors import Error
from dnnc.frontends.benchdnn import is_log, read_line, read_log, translate
from dnnc.ir.program import Module

__all__ = ["parse"]


def parse(line: str, driver: str | None = None) -> Module:
    """The function of one problem: benchdnn's arguments, or a line that `ONEDNN_VERBOSE=1` printed.

    `driver` stands for a leading `--conv` or the like. Scales and zero points that have values are its weights.
    """
    if not isinstance(line, str):
        raise Error(f"parse takes a line of text, not a {type(line).__name__}")
    reading = read_log(line, "<line>", driver) if is_log(line) else read_line(line, driver)
    if reading.unread:
        raise reading.unread[0]
    if len(reading.problems) != 1:
        raise Error(f"parse takes one problem, and this states {len(reading.problems)}; the commands take any number")
    for note in reading.notes:
        warnings.warn(note, stacklevel=2)
    return translate(reading.problems[0]).module()
