"""Binaries in Triton's cache folder. One that is damaged counts as missing, and one that cannot be kept still runs."""

from __future__ import annotations

import contextlib
import warnings
import zlib
from pathlib import Path

from triton.runtime.cache import get_cache_manager

_FILE = "binary"


def read(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        if file := get_cache_manager(key).get_file(_FILE):
            stored = Path(file).read_bytes()
            return stored[4:] if stored[:4] == _checksum(key, stored[4:]) else None
    return None


def write(key: str, data: bytes) -> None:
    try:
        get_cache_manager(key).put(_checksum(key, data) + data, _FILE)
    except OSError as error:
        advice = "so each process compiles its kernels again; set TRITON_CACHE_DIR to another folder"
        warnings.warn(f"dnnc cannot write to the kernel cache ({error.strerror}), {advice}", stacklevel=1)


def _checksum(key: str, data: bytes) -> bytes:
    """The driver takes a binary without its length, and would read past the end of a short one."""
    return zlib.crc32(key.encode() + data).to_bytes(4)
