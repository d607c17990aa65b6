"""Programs from text and from files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import safetensors

from dnnc.errors import Error
from dnnc.ir.expr import Unresolved
from dnnc.ir.parser import parse_module
from dnnc.ir.program import Module
from dnnc.passes.expand import expand
from dnnc.primitives import PRIMITIVES


def parse(text: str, name: str = "<string>") -> Module:
    """Parses and checks a program. Errors call its source `name`."""
    if not isinstance(text, str):
        raise Error(f"parse takes a program's text, not a {type(text).__name__}; dnnc.load takes a path")
    module = parse_module(text, name, PRIMITIVES)
    for function in module.values():
        # A function whose structure depends on a named dim is checked at the call.
        with contextlib.suppress(Unresolved):
            expand(function, {})
    return module


def load_text(path: str | os.PathLike[str]) -> Module:
    """Reads a `.dnn` file. Its weights are the tensors named like parameters in a `.safetensors` file beside it."""
    with file_errors("read", path):
        module = parse(Path(path).read_text(encoding="utf-8-sig"), str(path))
    if (weights := Path(path).with_suffix(".safetensors")).exists():
        names = {parameter.name.text for function in module.values() for parameter in function.parameters}
        with file_errors("read", weights), safetensors.safe_open(weights, "pt") as file:
            module.weights = {name: file.get_tensor(name) for name in names.intersection(file.keys())}
    return module


@contextlib.contextmanager
def file_errors(verb: str, path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise Error(f"cannot {verb} {path}: it is not UTF-8 text") from None
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise Error(f"cannot {verb} {path}: {getattr(error, 'strerror', None) or error}") from None
