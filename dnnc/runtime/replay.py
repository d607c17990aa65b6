"""Launches a chain of small kernels as one CUDA graph, which costs the host about as much as two of them.

The graph is recorded once for each stream. Before a replay, the kernels whose tensors have moved get the new addresses.
"""

from __future__ import annotations

import contextlib
import ctypes
import struct
import threading
import weakref
from collections.abc import Sequence
from ctypes import byref, c_void_p
from operator import itemgetter
from typing import NamedTuple

import torch

from dnnc.lowering.kernel import Kernel
from dnnc.lowering.target import Buffer
from dnnc.runtime import driver

_CALLS_BEFORE_RECORDING = 8
"""Recording costs as much as several calls, and some sizes never come again."""
_NON_BLOCKING, _RELAXED = 1, 2

_unused: list[tuple[c_void_p, c_void_p]] = []
"""Graphs to destroy. The collector may find them while the user records one, which destroying them would spoil."""


class _Link(NamedTuple):
    start: driver.Start
    pointers: Sequence[int]
    """Their places among the chain's."""
    sizes: int
    """How many arguments follow those."""


class Chain:
    """Its `start` is a `driver.Start` that takes a pointer for each of `buffers`, on the current stream."""

    def __init__(self, nests: Sequence[Kernel], starts: Sequence[driver.Start], buffers: Sequence[Buffer], gpu: int):
        places = {buffer: place for place, buffer in enumerate(buffers)}
        pairs = zip(nests, starts, strict=True)
        self._links = [_Link(start, [places[x] for x in nest.buffers], len(nest.sizes)) for nest, start in pairs]
        self._gpu, self._calls = gpu, 0
        self._graphs: dict[int, _Graph] = {}
        self._lock = threading.Lock()

    def start(self, stream: int, *pointers: int) -> None:
        self._calls += 1
        if self._calls <= _CALLS_BEFORE_RECORDING or torch._C._cuda_isCurrentStreamCapturing():
            for link in self._links:
                link.start(stream, *map(pointers.__getitem__, link.pointers))
            return
        with self._lock:
            if stream not in self._graphs:
                self._graphs[stream] = _Graph(self._links, self._gpu, stream, pointers)
            self._graphs[stream].replay(pointers)


class _KernelNode(ctypes.Structure):
    """A CUDA_KERNEL_NODE_PARAMS."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", ctypes.c_uint * 7),
        ("arguments", ctypes.POINTER(c_void_p)),
        ("rest", c_void_p * 3),
    )


class _Graph:
    def __init__(self, links: Sequence[_Link], gpu: int, stream: int, pointers: tuple[int, ...]) -> None:
        driver.enter_context(gpu)
        while _unused:
            with contextlib.suppress(IndexError):
                graph, executable = _unused.pop()
                driver.call("cuGraphExecDestroy", executable)
                driver.call("cuGraphDestroy", graph)
        self._gpu, self._stream, self._executable = gpu, c_void_p(stream), c_void_p()
        graph, nodes = _record(links, pointers)
        driver.call("cuGraphInstantiateWithFlags", byref(self._executable), graph, ctypes.c_ulonglong(0))
        weakref.finalize(self, _unused.append, (graph, self._executable))
        self._last, self._memory = pointers, (c_void_p * len(pointers))()
        self._write = struct.Struct(f"{len(pointers)}Q").pack_into
        self._nodes = [
            (itemgetter(*x.pointers), node, self._settings(x, node)) for x, node in zip(links, nodes, strict=True)
        ]

    def replay(self, pointers: tuple[int, ...]) -> None:
        if pointers != (last := self._last):
            self._write(self._memory, 0, *pointers)
            self._last = (0,) * len(pointers)  # in case this is interrupted
            for pick, node, settings in self._nodes:
                if pick(pointers) != pick(last):
                    driver.insist(self._gpu, "cuGraphExecKernelNodeSetParams_v2", self._executable, node, settings)
            self._last = pointers
        driver.insist(self._gpu, "cuGraphLaunch", self._executable, self._stream)

    def _settings(self, link: _Link, node: c_void_p) -> object:
        """The node's own, but that its pointers are read from this graph's memory."""
        settings, count = _KernelNode(), len(link.pointers) + link.sizes + len(driver.TRITON_SCRATCH)
        driver.call("cuGraphKernelNodeGetParams_v2", node, byref(settings))
        places = (ctypes.addressof(self._memory) + 8 * place for place in link.pointers)
        settings.arguments = (c_void_p * count)(*places, *settings.arguments[len(link.pointers) : count])
        return byref(settings)


def _record(links: Sequence[_Link], pointers: Sequence[int]) -> tuple[c_void_p, list[c_void_p]]:
    """The graph, and each link's node. The default stream cannot record, so this takes one of its own."""
    stream, graph, nodes = c_void_p(), c_void_p(), []
    status, latest, count = ctypes.c_int(), ctypes.POINTER(c_void_p)(), ctypes.c_size_t()
    driver.call("cuStreamCreate", byref(stream), _NON_BLOCKING)
    driver.call("cuStreamBeginCapture_v2", stream, _RELAXED)
    try:
        for link in links:
            link.start(stream.value, *map(pointers.__getitem__, link.pointers))
            driver.call("cuStreamGetCaptureInfo_v2", stream, byref(status), None, None, byref(latest), byref(count))
            nodes.append(c_void_p(latest[0]))
    finally:
        driver.call("cuStreamEndCapture", stream, byref(graph))
        driver.call("cuStreamDestroy_v2", stream)
    return graph, nodes
