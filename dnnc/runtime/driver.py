"""Loads and launches binaries through the CUDA driver.

Triton's own launcher is C that it compiles for each signature, which takes longer than most kernels do. It also cannot
launch ordinary blocks as clusters.
"""

from __future__ import annotations

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

from dnnc.errors import Error
from dnnc.runtime.compiler import Binary, Kernel

Start: TypeAlias = Callable[..., None]
"""Launches a kernel. It takes the stream and then the pointers, as integers."""

# The layouts and the numbers of cuda.h.
_GRID = struct.Struct("7I4x")
"""The head of a CUlaunchConfig: grid, block and shared memory. The stream, the attributes and their count follow."""
_CONFIG_BYTES = 56
_ATTRIBUTE = struct.Struct("I4x3I52x")
_COOPERATIVE, _CLUSTER_DIMENSION, _CLUSTER_POLICY, _STARTS_EARLY = 2, 4, 5, 6
_MOST_DYNAMIC_SHARED_BYTES, _ALLOWS_LARGE_CLUSTERS = 8, 14
_SPREAD = _PREFER_SHARED = 1
_PLAIN_SHARED_BYTES = 48 << 10

TRITON_SCRATCH = (0, 0)
"""Triton gives every kernel two more pointers, which ours never use."""


class Function:
    """A kernel on one GPU, which must be the current one. It is a `Launcher`."""

    def __init__(self, kernel: Kernel, binary: Binary, gpu: int) -> None:
        self._threads, self._shared_bytes, self._gpu = 32 * kernel.warps, binary.shared_bytes, gpu
        self._handle, module = ctypes.c_void_p(), ctypes.c_void_p()
        enter_context(gpu)
        call("cuModuleLoadData", ctypes.byref(module), binary.cubin)
        weakref.finalize(self, _library().cuModuleUnload, module).atexit = False
        call("cuModuleGetFunction", ctypes.byref(self._handle), module, kernel.name.encode())
        if binary.shared_bytes > _PLAIN_SHARED_BYTES:
            call("cuFuncSetCacheConfig", self._handle, _PREFER_SHARED)
            call("cuFuncSetAttribute", self._handle, _MOST_DYNAMIC_SHARED_BYTES, binary.shared_bytes)
        wanted = [(_COOPERATIVE, 1, 0, 0)] * kernel.is_cooperative + [(_STARTS_EARLY, 1, 0, 0)] * kernel.starts_early
        if kernel.layout and kernel.layout.cluster > 1:
            wanted += [(_CLUSTER_DIMENSION, kernel.layout.cluster, 1, 1), (_CLUSTER_POLICY, _SPREAD, 0, 0)]
            call("cuFuncSetAttribute", self._handle, _ALLOWS_LARGE_CLUSTERS, 1)
        self._attributes = [_ATTRIBUTE.pack(*attribute) for attribute in wanted]

    def __call__(self, blocks: int, pointers: int, sizes: Sequence[int]) -> Start:
        """The config, the arguments and the attributes lie in one piece of memory. A launch writes what changes."""
        grid = _GRID.pack(blocks, 1, 1, self._threads, 1, 1, self._shared_bytes)
        values, head = (*[0] * pointers, *sizes, *TRITON_SCRATCH), grid + bytes(_CONFIG_BYTES - len(grid))
        body = head + struct.pack(f"{len(values)}q", *values)
        memory = ctypes.create_string_buffer(body + b"".join(self._attributes))
        first, attributes = ctypes.addressof(memory) + len(head), ctypes.addressof(memory) + len(body)
        arguments = (ctypes.c_void_p * len(values))(*range(first, attributes, 8))
        write, at, count = struct.Struct(f"QQQ{pointers}Q").pack_into, len(grid), len(self._attributes)
        launch, handle, lock = _library().cuLaunchKernelEx, self._handle, threading.Lock()

        def start(stream: int, *addresses: int) -> None:
            with lock:
                write(memory, at, stream, attributes, count, *addresses)
                if launch(memory, handle, arguments, None):
                    insist(self._gpu, "cuLaunchKernelEx", memory, handle, arguments, None)

        return start


def insist(gpu: int, function: str, *arguments: object) -> None:
    """A new thread has no context, and its first call fails for that."""
    if getattr(_library(), function)(*arguments):
        enter_context(gpu)
        call(function, *arguments)


def enter_context(gpu: int) -> None:
    call("cuCtxSetCurrent", _context(gpu))


@cache
def _context(gpu: int) -> ctypes.c_void_p:
    """PyTorch's."""
    context = ctypes.c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), gpu)
    return context


def call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise Error(f"CUDA's {function} failed: {(text.value or b'').decode()} (error {status})")


@cache
def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")
