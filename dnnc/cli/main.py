"""The entry point. Exit status: 0 success, 1 a failed check, 2 bad input."""

from __future__ import annotations

import sys
from functools import partial
from importlib.metadata import version
from typing import Annotated

import torch
import typer

from dnnc.cli import bench, cache, emit, run, tune
from dnnc.errors import Error

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False, rich_markup_mode=None)
_command = partial(app.command, context_settings={"ignore_unknown_options": True})  # they may be benchdnn's
_command("run")(run.run)
_command("compile")(emit.compile_file)
_command("bench")(bench.bench)
_command("tune")(tune.tune_files)
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dnnc {version('dnnc')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compiles graphs of DNN primitives to fused Triton kernels."""


def main() -> None:
    try:
        app(prog_name="dnnc")
    except (Error, torch.OutOfMemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
