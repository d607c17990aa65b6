"""Copies between engines. Kernels convert on the GPU, so this only moves bytes.

The driver stages pageable memory through one small buffer with one thread. A ring of pinned buffers lets all cores
fill one while the copy engine empties another.
"""

from __future__ import annotations

import threading
from functools import cache

import numpy as np
import torch

from dnnc.runtime.buffers import dim_order
from dnnc.runtime.devices import CPU

_SLOT_BYTES = 8 << 20
_SLOTS = 4
_LEAST_STAGED_BYTES = 1 << 20


def empty_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Dense, with its dims in the same order."""
    shape, order = tensor.shape, dim_order(tensor)
    if device != CPU or tensor.nbytes < _LEAST_STAGED_BYTES:
        return torch.empty_permuted(shape, order, dtype=tensor.dtype, device=device)
    # NumPy asks for huge pages, which spares the first write to this memory most of its page faults.
    memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8)).untyped_storage()
    strides = torch.empty_permuted(shape, order, device="meta").stride()
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(memory, 0, shape, strides)


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return copy(empty_like(tensor, device), tensor)


def copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """When this returns, host memory has been read or written; the GPU's side is ordered on the current stream."""
    host, gpu = (source, target) if source.is_cpu else (target, source)
    source, order = source.detach(), dim_order(gpu)
    if gpu.is_cpu or not host.is_cpu or gpu.nbytes < _LEAST_STAGED_BYTES or host.is_pinned():
        return target.copy_(source)
    if not host.permute(order).is_contiguous():
        return copy(target, move(source, CPU)) if source.is_cpu else target.copy_(move(source, CPU))
    host_bytes, gpu_bytes = (side.detach().permute(order).view(-1).view(torch.uint8) for side in (host, gpu))
    ring = _ring(gpu.device)
    with ring.lock, torch.cuda.device(gpu.device):
        (ring.upload if source.is_cpu else ring.download)(host_bytes.split(_SLOT_BYTES), gpu_bytes.split(_SLOT_BYTES))
    return target


class _Ring:
    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.slots = torch.empty(_SLOTS, _SLOT_BYTES, dtype=torch.uint8, device=CPU, pin_memory=True).unbind()
        self.copied = [torch.cuda.Event() for _ in self.slots]
        self.lock = threading.Lock()

    def upload(self, host: tuple[torch.Tensor, ...], gpu: tuple[torch.Tensor, ...]) -> None:
        stream = torch.cuda.current_stream()
        for turn, (source, target) in enumerate(zip(host, gpu, strict=True)):
            slot = self._free_slot(turn, len(source))
            target.copy_(slot.copy_(source), non_blocking=True)
            self.copied[turn % _SLOTS].record(stream)

    def download(self, host: tuple[torch.Tensor, ...], gpu: tuple[torch.Tensor, ...]) -> None:
        stream = torch.cuda.current_stream()
        for turn in range(len(host) + _SLOTS):
            if turn >= _SLOTS:
                target = host[turn - _SLOTS]
                target.copy_(self._free_slot(turn, len(target)))
            if turn < len(gpu):
                self._free_slot(turn, len(gpu[turn])).copy_(gpu[turn], non_blocking=True)
                self.copied[turn % _SLOTS].record(stream)

    def _free_slot(self, turn: int, size: int) -> torch.Tensor:
        self.copied[turn % _SLOTS].synchronize()
        slot = self.slots[turn % _SLOTS]
        return slot if size == _SLOT_BYTES else slot[:size]


@cache
def _ring(device: torch.device) -> _Ring:
    return _Ring()
