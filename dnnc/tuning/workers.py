"""Compiles candidates on all cores. Triton's front end is Python, so threads would take turns at it."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.pool import Pool, ThreadPool
from typing import Self

from dnnc.runtime.compiler import Binary, Kernel, binary
from dnnc.runtime.interpreter import LANGUAGE_LOCK


class Workers:
    """They are forked when first needed, as a `DataLoader`'s are, and never touch the GPU."""

    def __init__(self) -> None:
        self.count = max(len(os.sched_getaffinity(0)) - 1, 1)
        self._pool: Pool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def compile(self, kernels: Sequence[Kernel], on_done: Callable[[list[Binary] | BaseException], None]) -> None:
        """`on_done` is called in another thread; or never, if the compiler crashes."""
        self._pool = self._pool or self._start()
        self._pool.apply_async(_binaries, (kernels,), callback=on_done, error_callback=on_done)

    def stop(self) -> None:
        """Drops the work in hand."""
        if self._pool:
            self._pool.terminate()
        self._pool = None

    def _start(self) -> Pool:
        if multiprocessing.current_process().daemon:  # it may have no children
            return ThreadPool(self.count)
        with LANGUAGE_LOCK, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return multiprocessing.get_context("fork").Pool(self.count, _become_a_worker)


def _become_a_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # training frameworks catch it
    warnings.simplefilter("ignore")  # each would repeat what the parent says
    gc.freeze()  # collecting the parent's garbage could free its tensors
    os.nice(5)


def _binaries(kernels: Sequence[Kernel]) -> list[Binary]:
    return list(map(binary, kernels))
