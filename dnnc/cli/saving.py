"""Saves a file whole or not at all, so that a full disk or Ctrl-C leaves the old one as it was."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dnnc.api.loading import file_errors


@contextlib.contextmanager
def saving(path: Path) -> Iterator[Path]:
    """Gives where to write."""
    with file_errors("write", path):
        if not path.is_file():  # there is nothing to lose, and it may be a pipe
            yield path
            return
        with tempfile.TemporaryDirectory(dir=(old := path.resolve()).parent) as folder:
            yield (new := Path(folder, path.name))
            shutil.copymode(old, new)
            new.replace(old)
