"""The winners of earlier searches, in SQLite. What it holds is only ever matched against legal configs."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path

import platformdirs

from dnnc.errors import Error
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import Config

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


def find(region: Region, legal: Sequence[Config]) -> Config | None:
    if not store_path().exists():
        return None
    with _connect() as database:
        row = database.execute("SELECT config FROM winners WHERE computation = ? AND gpu = ?", _key(region)).fetchone()
    return next((config for config in legal if (_text(config),) == row), None) if row else None


def save(region: Region, config: Config, microseconds: float) -> None:
    with _connect() as database:
        row = (*_key(region), region.name.encode(errors="replace").decode(), _text(config), microseconds)
        database.execute("INSERT OR REPLACE INTO winners VALUES (?, ?, ?, ?, ?)", row)


def _key(region: Region) -> tuple[str, str]:
    return hashlib.sha256(region.fingerprint.encode()).hexdigest(), region.target.name


def _text(config: Config) -> str:
    """Without the fields that have their defaults, so that a new field leaves stored winners as they are."""
    chosen = {f.name: value for f in fields(config) if (value := getattr(config, f.name)) != f.default}
    return json.dumps(chosen, sort_keys=True)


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
        raise Error(f"cannot use the tuning store {path}: {error}; delete it, or set DNNC_CACHE_DIR") from error
