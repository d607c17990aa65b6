"""Tables, JSON and progress bars. Users' names are printed as text, never as markup."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from dnnc.verbose import printable


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], stderr: bool = False) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(stderr=stderr)
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def print_json(records: Sequence[Any]) -> None:
    print(json.dumps(records, indent=2))


def progress() -> Progress:
    """On a terminal's stderr, and gone when the work ends."""
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)


def track(bar: Progress, items: Sequence[Any]) -> Iterable[Any]:
    task = bar.add_task("", total=len(items))
    for item in items:
        bar.update(task, description=printable(item))
        yield item
        bar.advance(task)
