"""`dnnc cache`"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from dnnc.cli import options
from dnnc.cli.saving import saving
from dnnc.display import print_json, print_table
from dnnc.errors import Error
from dnnc.tuning import store
from dnnc.tuning.winners import read_winners, to_json

app = typer.Typer(no_args_is_help=True, help="List, export, import or clear the stored winners.")


@app.command("list")
def list_winners(
    file: Annotated[Path | None, typer.Argument(help="An export to check and show instead.")] = None,
    json: options.Json = False,
) -> None:
    """Show the stored winners."""
    winners = store.winners() if file is None else read_winners(file)
    if json:
        print_json([winner._asdict() for winner in winners])
    elif winners:
        rows = (
            [
                x.gpu,
                x.name,
                x.computation[:8],
                " ".join(f"{k}={v}" for k, v in x.config.items()),
                f"{x.microseconds:.1f}",
            ]
            for x in winners
        )
        print_table(["GPU", "function", "computation", "config", "µs"], rows)
    print(f"{len(winners)} winner(s) in {file or store.store_path()}", file=sys.stderr)


@app.command("export")
def export(file: Annotated[Path | None, typer.Argument(help="By default, standard output.")] = None) -> None:
    """Write the stored winners as JSON."""
    text = to_json(winners := store.winners())
    if file is None:
        print(text, end="")
        return
    with saving(file) as new:
        if file.exists() and store.store_path().exists() and file.samefile(store.store_path()):
            raise Error(f"the export would overwrite the store, {file}")
        new.write_text(text, encoding="utf-8")
    print(f"exported {len(winners)} winner(s) to {file}", file=sys.stderr)


@app.command("import")
def import_files(files: Annotated[list[Path], typer.Argument(help="One or more exports.")]) -> None:
    """Add exported winners to the store: all of them, or on an error none."""
    winners = {winner.key: winner for file in files for winner in read_winners(file)}
    store.add(winners.values())
    print(f"imported {len(winners)} winner(s) into {store.store_path()}", file=sys.stderr)


@app.command("clear")
def clear() -> None:
    """Delete every stored winner."""
    print(f"deleted {store.clear()} winner(s) from {store.store_path()}", file=sys.stderr)
