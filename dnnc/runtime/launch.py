"""A list of kernels at concrete sizes: the allocations and the launches, and nothing else."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from dnnc.ir import expr
from dnnc.ir.dtypes import U8
from dnnc.lowering.target import Buffer
from dnnc.runtime.buffers import Allocation
from dnnc.runtime.launchers import Launcher, launchers
from dnnc.runtime.replay import Chain
from dnnc.runtime.reporting import reporting_launchers
from dnnc.runtime.stages import Launch, Sizes
from dnnc.runtime.straight import define, listed
from dnnc.verbose import is_verbose

Run: TypeAlias = Callable[..., list[torch.Tensor]]
"""Takes the inputs, and maybe a tensor or None for each output. Gives the outputs, new where none was given."""

_PARAMETERS = "inputs, outs=()"
_MOST_POOLED_BYTES = 6 << 20
_POOL_ALIGNMENT = 512
_LEAST_CHAINED = 3


def launching(
    launches: Sequence[Launch],
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    sizes: Sizes,
    device: torch.device,
    loaded: Sequence[Launcher] = (),
) -> Run:
    """A buffer is allocated for its first kernel. Scratch is released after its last, so it belongs to one call.

    Kernels that come `loaded` may be unloaded again, so no graph is made of them.
    """
    load, nests = reporting_launchers if is_verbose() else launchers, [launch.nest for launch in launches]
    steps: list[Sequence[Buffer]] = [nest.buffers for nest in nests]
    starts = [
        launcher(expr.evaluate(nest.blocks, sizes), len(nest.buffers), [sizes[symbol] for symbol in nest.sizes])
        for nest, launcher in zip(nests, loaded or load([x.kernel for x in launches], device), strict=True)
    ]
    buffers = list(dict.fromkeys(itertools.chain(*steps)))
    is_small = sum(_bytes(x, sizes) for x in set(buffers) - {*inputs, *outputs}) <= _MOST_POOLED_BYTES
    if is_small and len(steps) >= _LEAST_CHAINED and device.type == "cuda" and not (loaded or is_verbose()):
        steps, starts = [buffers], [Chain(nests, starts, buffers, device.index).start]
    script = _Script(steps, inputs, outputs, sizes, is_small)
    names: dict[str, object] = {"index": device.index, "nothing": [None] * len(outputs), **script.offsets}
    names["current_stream"] = torch._C._cuda_getCurrentRawStream if device.type == "cuda" else lambda _: 0
    names |= {f"start{step}": start for step, start in enumerate(starts)}
    allocations = {name: Allocation(buffer, sizes, device) for name, buffer in script.allocated.items()}
    plain: Run = define(_PARAMETERS, script.lines, names | allocations)
    if device.type != "cuda":
        return plain

    def with_care(*arguments: Any) -> list[torch.Tensor]:
        with torch.cuda.device(device):
            return plain(*arguments)

    # Inductor's way past the dispatcher knows only the current GPU, and not deterministic mode's NaNs.
    checks = {"current_gpu": torch._C._cuda_getDevice, "is_deterministic": torch._C._get_deterministic_algorithms}
    quick = {name: allocation.quick() for name, allocation in allocations.items()}
    guard = "if current_gpu() != index or is_deterministic(): return with_care(inputs, outs)"
    return define(_PARAMETERS, [guard, *script.lines], names | quick | checks | {"with_care": with_care})


class _Script:
    """Tensor `x3` lies at `p3`, and `new3` makes it.

    An allocation costs half as much as a launch, so where there is little scratch, it is all cut from one pool.
    """

    def __init__(
        self,
        steps: Sequence[Sequence[Buffer]],
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        sizes: Sizes,
        pools: bool,
    ) -> None:
        self._slots = slots = {buffer: slot for slot, buffer in enumerate([*inputs, *outputs])}
        given, results = range(len(inputs)), range(len(inputs), len(inputs) + len(outputs))
        last_use = {buffer: step for step, buffers in enumerate(steps) for buffer in buffers if buffer not in slots}
        self.allocated: dict[str, Buffer] = {}
        self.offsets: dict[str, int] = {}
        self.lines = [f"[{listed('x', given)}] = inputs", f"[{listed('x', results)}] = outs or nothing"]
        self.lines += ["stream = current_stream(index)", *(f"p{slot} = x{slot}.data_ptr()" for slot in given)]
        self._placed = set(inputs)
        pooled = self._pool([buffer for buffer in last_use if pools and not buffer.zeroed], sizes)
        for step, buffers in enumerate(steps):
            pointers = listed("p", map(self._place, buffers))
            self.lines.append(f"start{step}(stream, {pointers})")
            self.lines += [f"del x{slots[x]}" for x in buffers if last_use.get(x) == step and x not in pooled]
        self.lines.append(f"return [{listed('x', map(self._place, outputs))}]")

    def _place(self, buffer: Buffer) -> int:
        is_result, slot = buffer in self._slots, self._slots.setdefault(buffer, len(self._slots))
        if buffer not in self._placed:
            self._placed.add(buffer)
            self.allocated[f"new{slot}"] = buffer
            self.lines += [
                f"if x{slot} is None: " * is_result + f"x{slot} = new{slot}()",
                f"p{slot} = x{slot}.data_ptr()",
            ]
        return slot

    def _pool(self, scratch: Sequence[Buffer], sizes: Sizes) -> set[Buffer]:
        *offsets, total = itertools.accumulate((_bytes(buffer, sizes) for buffer in scratch), initial=0)
        if len(scratch) < 2:
            return set()
        pool = self._place(Buffer.dense("pool", U8, (total,)))
        for buffer, offset in zip(scratch, offsets, strict=True):
            slot = self._slots[buffer] = len(self._slots)
            self.offsets[f"offset{slot}"] = offset
            self.lines.append(f"p{slot} = p{pool} + offset{slot}")
        self._placed.update(scratch)
        return set(scratch)


def _bytes(buffer: Buffer, sizes: Sizes) -> int:
    size = max(expr.evaluate(buffer.span, sizes), 0) * buffer.dtype.itemsize
    return size + -size % _POOL_ALIGNMENT
