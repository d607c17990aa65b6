"""Where a call runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

from dnnc.errors import Error
from dnnc.lowering.target import Target

CPU = torch.device("cpu")

_COPY_SHARE = 0.9

INTERPRETING = ContextVar("interpreting", default=False)


@contextlib.contextmanager
def interpret() -> Iterator[None]:
    """Inside, calls on CPU tensors run the generated kernels in Triton's interpreter, even where there is a GPU."""
    token = INTERPRETING.set(True)
    try:
        yield
    finally:
        INTERPRETING.reset(token)


def default_device() -> torch.device:
    if INTERPRETING.get() or not torch.cuda.is_available():
        return CPU
    return torch.device("cuda", torch.cuda.current_device())


def engine_device(engine: str | None, running_on: torch.device) -> torch.device:
    """Where a value declared `on engine` lives. In the interpreter, everything is on the CPU."""
    if engine is None or running_on == CPU:
        return running_on
    device = torch.device(engine)
    if device != CPU and device.index >= torch.cuda.device_count():
        raise Error(f"there is no {engine}: this machine has {torch.cuda.device_count()} GPU(s)")
    return device


@cache
def target_of(device: torch.device) -> Target:
    if device == CPU:
        return Target()
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip or gpu.major < 8:
        raise Error(f"dnnc needs an NVIDIA GPU of compute capability 8.0 or more, and {device} is a {gpu.name}")
    peak = 2 * gpu.memory_clock_rate / 1000 * gpu.memory_bus_width / 8  # from kHz and bits, at two transfers a cycle
    sizes = gpu.multi_processor_count, gpu.L2_cache_size, gpu.shared_memory_per_block_optin
    return Target(gpu.name, gpu.major * 10 + gpu.minor, *sizes, max(round(_COPY_SHARE * peak, -5), 1e5))
