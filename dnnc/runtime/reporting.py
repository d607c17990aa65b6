"""Launchers that report their compiles and launches, for `DNNC_VERBOSE`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial

import torch

from dnnc.runtime.compiler import Kernel
from dnnc.runtime.driver import Start
from dnnc.runtime.launchers import Launcher, launchers
from dnnc.verbose import log

_reported: set[tuple[Kernel, torch.device]] = set()


def reporting_launchers(kernels: Sequence[Kernel], device: torch.device) -> list[Launcher]:
    start = time.perf_counter()
    plain = launchers(kernels, device)
    seconds = time.perf_counter() - start
    new = [kernel for kernel in dict.fromkeys(kernels) if (kernel, device) not in _reported]
    for kernel in new:
        _reported.add((kernel, device))
        log("compile", f"{kernel.name} for {device}: {kernel.config}; {seconds:.2f} s for {len(new)} kernel(s)")
    return [partial(_reporting, f"{k.name} on {device}", k.warps, x) for k, x in zip(kernels, plain, strict=True)]


def _reporting(title: str, warps: int, launcher: Launcher, blocks: int, pointers: int, sizes: Sequence[int]) -> Start:
    plain = launcher(blocks, pointers, sizes)

    def start(stream: int, *addresses: int) -> None:
        log("launch", f"{title}: {blocks} block(s) of {warps} warp(s)")
        plain(stream, *addresses)

    return start
