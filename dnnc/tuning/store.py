"""The winners of earlier searches, in SQLite. What it holds is only ever matched against legal configs."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sqlite3
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from dnnc.errors import Error
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import Config, ranked_configs
from dnnc.lowering.target import Target
from dnnc.tuning.winners import Winner, checked, read_winners

FORMAT_VERSION = 1

_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS winners (
    computation TEXT NOT NULL, gpu TEXT NOT NULL, name TEXT NOT NULL, config TEXT NOT NULL, microseconds REAL NOT NULL,
    PRIMARY KEY (computation, gpu)
);
PRAGMA user_version = {FORMAT_VERSION};
"""


def store_path() -> Path:
    return Path(os.environ.get("DNNC_CACHE_DIR") or platformdirs.user_cache_dir("dnnc")) / "tunings.sqlite"


def find(region: Region) -> Config | None:
    """The first winner that is still legal: from the file that `DNNC_TUNINGS` names, or else from the store."""
    return first_legal(region, _candidates(key_of(region.fingerprint, region.target)))


def first_legal(region: Region, winners: Iterable[Winner]) -> Config | None:
    legal = cache(lambda: ranked_configs(region))
    return next((config for winner in winners for config in legal() if _describes(winner.config, config)), None)


def save(region: Region, config: Config, microseconds: float) -> None:
    computation, gpu = key_of(region.fingerprint, region.target)
    add([Winner(gpu, region.name.encode(errors="replace").decode(), settings_of(config), microseconds, computation)])


def add(winners: Iterable[Winner]) -> None:
    """All or none. Each replaces what the store has for its computation and GPU."""
    rows = (winner._asdict() | {"config": json.dumps(winner.config, sort_keys=True)} for winner in winners)
    with _connect() as database:
        database.executemany(
            "INSERT OR REPLACE INTO winners VALUES (:computation, :gpu, :name, :config, :microseconds)", rows
        )


def winners() -> list[Winner]:
    return _select("ORDER BY gpu, name, computation")


def clear() -> int:
    """Gives how many there were. The file stays, since other processes may have it open."""
    if not os.path.exists(store_path()):
        return 0
    with _connect() as database:
        return database.execute("DELETE FROM winners").rowcount


def _candidates(key: tuple[str, str]) -> Iterator[Winner]:
    if (file := os.environ.get("DNNC_TUNINGS")) and key in (shared := _shared_winners(file)):
        yield shared[key]
    try:
        yield from _select("WHERE computation = ? AND gpu = ?", key)
    except Error as error:
        warnings.warn(f"dnnc goes on without stored winners: {error}", stacklevel=1)


@cache
def _shared_winners(file: str) -> dict[tuple[str, str], Winner]:
    try:
        return {winner.key: winner for winner in read_winners(Path(file))}
    except Error as error:
        raise Error(f"DNNC_TUNINGS: {error}") from None


def _select(clause: str, values: Sequence[str] = ()) -> list[Winner]:
    """Reading never makes a store, so it works where nothing can be written."""
    if not os.path.exists(store_path()):
        return []
    with _connect() as database:
        rows = database.execute(f"SELECT gpu, name, config, microseconds, computation FROM winners {clause}", values)
        try:
            found = (Winner(gpu, name, json.loads(config), *rest) for gpu, name, config, *rest in rows)
            return [checked(number, winner._asdict()) for number, winner in enumerate(found, 1)]
        except (Error, TypeError, ValueError, RecursionError) as error:
            raise sqlite3.DataError(f"a row is damaged ({error})") from None


def key_of(computation: str, target: Target) -> tuple[str, str]:
    return hashlib.sha256(computation.encode()).hexdigest(), target.name


def _all_settings(config: Config) -> dict[str, Any]:
    """As JSON gives them back."""
    return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(config).items()}


def settings_of(config: Config) -> dict[str, Any]:
    """Without the fields that have their defaults, so that a new field leaves stored winners as they are."""
    settings = _all_settings(config)
    return {f.name: settings[f.name] for f in fields(config) if getattr(config, f.name) != f.default}


def _describes(stored: dict[str, Any], config: Config) -> bool:
    """A field that has its default may be stated or left out."""
    return stored.items() <= _all_settings(config).items() and settings_of(config).items() <= stored.items()


@contextlib.contextmanager
def _connect() -> Iterator[sqlite3.Connection]:
    path = store_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as database, database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise Error(f"the tuning store {path} has format {version}, which needs a newer dnnc")
            if version == 0:
                database.executescript(_SCHEMA)
            yield database
    except (OSError, sqlite3.Error) as error:
        is_intact = isinstance(error, OSError | sqlite3.OperationalError)  # as when it is full, read-only or locked
        advice = "set DNNC_CACHE_DIR to another folder" + ", or delete it" * (not is_intact)
        raise Error(f"cannot use the tuning store {path}: {error}; {advice}") from error
