"""Runs a region's candidates on scratch data, and checks that each gives the right result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

import torch

from dnnc.ir import expr
from dnnc.ir.dtypes import DType
from dnnc.ir.graph import Dot, Node
from dnnc.ir.maps import is_widening
from dnnc.lowering.region import Region
from dnnc.lowering.target import Buffer
from dnnc.runtime.buffers import Allocation
from dnnc.runtime.checking import Tolerance, random_values
from dnnc.runtime.compiler import Binary
from dnnc.runtime.launch import launching
from dnnc.runtime.launchers import load
from dnnc.runtime.stages import Launch, Sizes
from dnnc.tuning.measure import Timer

_RECURRENT_SCALE = 1 / 32
"""With weights of unit size a recurrence is chaotic, and two right results end far apart."""
_DRIFTED_PLACES = 8
_LARGEST_HALF = torch.finfo(torch.half).max


class Bench:
    def __init__(self, region: Region, sizes: Sizes, device: torch.device) -> None:
        self.region, self.timer, self._sizes, self._device = region, Timer(device), sizes, device
        generator, scale = torch.Generator(device).manual_seed(0), _RECURRENT_SCALE if region.recurrence else 1
        self._tensors = {x: _scratch(x, sizes, generator, scale) for x in dict.fromkeys(region.buffers.values())}
        for buffer in _statistics(region):
            self._tensors[buffer].abs_().add_(1)
        self._written = [region.buffers[write.node] for write in region.group.writes]
        self._precisions = {region.buffers[node]: _precision(node) for node, _ in region.group.writes}
        self._tolerance = Tolerance(region.group.nodes())
        self._drift = _drift(region)
        self._expected: list[torch.Tensor] = []
        self.bytes = sum(tensor.nbytes for tensor in self._tensors.values())

    def runner(self, launches: Sequence[Launch], binaries: Sequence[Binary] = ()) -> Callable[[], object]:
        """Kernels that come with their binaries are loaded only for as long as it lives."""
        loaded = [load(x.kernel, compiled, self._device) for x, compiled in zip(launches, binaries, strict=False)]
        run = launching(launches, list(self._tensors), (), self._sizes, self._device, loaded)
        return partial(run, list(self._tensors.values()))

    def is_right(self, run: Callable[[], object]) -> bool:
        """The first that is asked about is the reference. Another is not right if its scratch does not fit."""
        results = [self._tensors[buffer] for buffer in self._written]
        for result, buffer, want in zip_longest(results, self._written, self._expected):
            if buffer.zeroed or result.is_floating_point() or want is None:
                result.fill_(float("nan") if result.is_floating_point() and not buffer.zeroed else 0)
            else:
                result.copy_(_far_from(want))
        try:
            run()
        except torch.OutOfMemoryError:
            if not self._expected:
                raise
            return False
        self._expected = self._expected or [result.clone() for result in results]
        return all(map(self._agree, results, self._expected, self._written))

    def _agree(self, got: torch.Tensor, want: torch.Tensor, buffer: Buffer) -> bool:
        if torch.equal(got, want):
            return True
        if not buffer.zeroed and _is_unwritten(got, want).any():  # the tolerance lets a few elements be far off
            return False
        if got.dtype is torch.half:  # made-up statistics can take results to where a last place decides on overflow
            got, want = (x.clamp(-_LARGEST_HALF, _LARGEST_HALF) for x in (got, want))
        noise = self._drift and self._drift * float(want.float().abs().nanmean())
        return self._tolerance.error(got, want, self._precisions[buffer], noise) <= 1


def _precision(node: Node) -> DType:
    """Under autocast, a weight's gradient is rounded to 16 bits and then widened."""
    return node.operands[0].dtype if is_widening(node) and node.operands[0].dtype.bits == 16 else node.dtype


def _far_from(integers: torch.Tensor) -> torch.Tensor:
    return ~integers if integers.dtype is torch.bool else integers ^ 64


def _is_unwritten(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    return (got != got) & (want == want) if got.is_floating_point() else got == _far_from(want)


def _statistics(region: Region) -> set[Buffer]:
    """Small operands of a reduction, such as variances. Near 0 they would leave its results to rounding errors."""
    if not region.group.spaces:
        return set()
    small = (x.buffer for x in region.accesses if not x.is_write and x not in region.major)
    return {buffer for buffer in small if buffer.dtype.is_float and buffer.dtype.bits >= 32}


def _drift(region: Region) -> float:
    """As a share of a result's typical size. A cell rounds its state for each product, and a tie may go either way."""
    dots = (node for scan in region.group.scans for node in scan.body.nodes() if isinstance(node, Dot))
    dtypes = (torch.half if dot.precision == "tf32" else dot.operands[0].dtype.storage for dot in dots)
    return _DRIFTED_PLACES * max((torch.finfo(x).eps for x in dtypes if x.is_floating_point), default=0)


def _scratch(buffer: Buffer, sizes: Sizes, generator: torch.Generator, scale: float) -> torch.Tensor:
    """Random values with the buffer's strides and alignment."""
    layout, offset = Allocation(buffer, sizes, generator.device), int(not buffer.aligned)
    span = max(expr.evaluate(buffer.span, sizes), 0)
    values = random_values(buffer.dtype, [span + offset], generator, scale)
    return values.as_strided(layout.shape, layout.strides, offset)
