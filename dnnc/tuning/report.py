"""What tuning shows a person: its progress, and then what it gained."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from rich.progress import Progress

from dnnc.tuning.search import Outcome
from dnnc.verbose import printable

OnProgress: TypeAlias = Callable[[str, int, int], None]
"""Gets a kernel's name, and its candidates done and in all."""

HEADERS = ["kernel", "config", "µs before", "µs after", "of the roofline"]


def showing(bar: Progress) -> OnProgress:
    task = bar.add_task("configs")
    return lambda name, done, total: bar.update(task, description=printable(name), completed=done, total=total)


def row(found: Outcome, bandwidth: float) -> list[object]:
    return [found.name, found.config, f"{found.before:.1f}", f"{found.after:.1f}", f"{found.share(bandwidth):.0%}"]
