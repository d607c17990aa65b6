"""Programs from text and from files."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path

import safetensors

from dnnc.errors import Error
from dnnc.ir import limits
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
    module = parse(read_text(path), str(path))
    if (weights := Path(path).with_suffix(".safetensors")).exists():
        names = {parameter.name.text for function in module.values() for parameter in function.parameters}
        with file_errors("read", weights), safetensors.safe_open(weights, "pt") as file:
            module.weights = {name: file.get_tensor(name) for name in names.intersection(file.keys())}
    return module


def read_bytes(path: str | os.PathLike[str], limit: limits.Limit) -> bytes:
    with file_errors("read", path), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size or limit.most  # a pipe has none
        if size > limit.most or len(data := file.read(size + 1)) > limit.most:
            raise ValueError(limit)
    return data


def read_text(path: str | os.PathLike[str]) -> str:
    return decode(read_bytes(path, limits.TEXT_BYTES), path)


def decode(data: bytes, path: str | os.PathLike[str], errors: str = "strict") -> str:
    """Without a byte order mark, and with any system's line ends as `\\n`."""
    with file_errors("read", path):
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors).read()


@contextlib.contextmanager
def file_errors(verb: str, path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise Error(f"cannot {verb} {path}: it is not UTF-8 text") from None
    except (OSError, ValueError, MemoryError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or str(error) or "out of memory"
        raise Error(f"cannot {verb} {path}: {cause}") from None
