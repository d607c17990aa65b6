"""Modules from files, by their suffix."""

from __future__ import annotations

import os
from pathlib import Path

from dnnc.api.loading import load_text
from dnnc.errors import Error
from dnnc.ir.program import Module


def load(path: str | os.PathLike[str]) -> Module:
    """Reads an `.onnx` model, or else a `.dnn` program, with its weights."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"load takes a path, not a {type(path).__name__}")
    if Path(path).suffix.lower() != ".onnx":
        return load_text(path)
    from dnnc.frontends.onnx import models  # it needs an optional package

    return models.load(Path(path))
