"""The kernels that this process has loaded. They stay so, since a CUDA graph may hold one."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import torch

from dnnc.runtime import driver, interpreter
from dnnc.runtime.compiler import Binary, Kernel, binary, triton_function
from dnnc.runtime.devices import CPU

Launcher: TypeAlias = Callable[[int, int, Sequence[int]], driver.Start]
"""Takes the number of blocks, that of the pointers, and the sizes that follow those."""

_launchers: dict[tuple[Kernel, torch.device], Launcher] = {}


def launchers(kernels: Sequence[Kernel], device: torch.device) -> list[Launcher]:
    """Compiles, in parallel, those that this process has not yet."""
    missing = list(dict.fromkeys(kernel for kernel in kernels if (kernel, device) not in _launchers))
    if missing and device == CPU:
        _launchers.update({(kernel, device): _interpreted(kernel) for kernel in missing})
    elif missing:
        with interpreter.LANGUAGE_LOCK, ThreadPoolExecutor(os.cpu_count()) as pool:
            for kernel, compiled in zip(missing, pool.map(binary, missing), strict=True):
                _launchers.setdefault((kernel, device), load(kernel, compiled, device))
    return [_launchers[kernel, device] for kernel in kernels]


def load(kernel: Kernel, compiled: Binary, device: torch.device) -> Launcher:
    """For as long as the result is alive."""
    if device == CPU:
        return _interpreted(kernel)
    with torch.cuda.device(device):
        return driver.Function(kernel, compiled, device.index)


def _interpreted(kernel: Kernel) -> Launcher:
    function = triton_function(kernel.name, kernel.source)
    return lambda blocks, _, sizes: (
        lambda _, *pointers: interpreter.run(
            function, blocks, kernel.types, [*pointers, *sizes], kernel.is_cooperative, kernel.layout
        )
    )
