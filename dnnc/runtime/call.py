"""A plan at the exact sizes of a call, with the copies that `out=` and other engines may need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from dnnc.errors import Error
from dnnc.runtime import transfer
from dnnc.runtime.buffers import byte_span, share_memory
from dnnc.runtime.launch import Run, launching
from dnnc.runtime.plan import Plan
from dnnc.runtime.stages import Sizes

Outs: TypeAlias = Sequence[torch.Tensor | None]

SHARED_OUTS = "two results are given the same memory in out="


class _Hazard(NamedTuple):
    """An out, and an input or another out, which overlap if the distance between them lies within the limits."""

    out: int
    other: int
    below: int
    above: int
    may_coincide: bool


class Call:
    """All its calls have tensors of the same shapes, strides and devices."""

    def __init__(
        self, plan: Plan, sizes: Sizes, device: torch.device, homes: Sequence[torch.device] | None, has_outs: bool
    ) -> None:
        """`homes` says where each result lives, if anything crosses engines."""
        self.kernels = [launch.kernel for launch in plan.launches]
        self.plan, self._device, self._homes = plan, device, homes or ()
        self._launch = launching(plan.launches, plan.inputs, plan.outputs, sizes, device)
        self._hazards: list[_Hazard] | None = None
        self._interleaved: dict[tuple[int, int], int] = {}
        """For two outs, the last distance at which they were found to share no element."""
        self.run: Run = self._run_across_engines if homes else self._run_into if has_outs else self._launch

    def _run_across_engines(self, tensors: Sequence[torch.Tensor], outs: Outs = ()) -> list[torch.Tensor]:
        device, outs = self._device, outs or [None] * len(self._homes)
        tensors = [tensor if tensor.device == device else transfer.move(tensor, device) for tensor in tensors]
        results = self._run_into(tensors, outs, [x if x is not None and x.device == device else None for x in outs])
        return [x if x.device == home else transfer.move(x, home) for x, home in zip(results, self._homes, strict=True)]

    def _run_into(self, tensors: Sequence[torch.Tensor], outs: Outs, local: Outs = ()) -> list[torch.Tensor]:
        """The kernels write straight into a `local` out, unless it overlaps something in a way that they must not."""
        everything, writable = [*outs, *tensors], list(local or outs)
        if self._hazards is None:
            self._hazards = self._find_hazards(everything, len(outs))
        starts = [0 if tensor is None else tensor.data_ptr() for tensor in everything]
        for out, other, below, above, may_coincide in self._hazards:
            if below < (distance := starts[other] - starts[out]) < above and (distance or not may_coincide):
                if other >= len(outs):
                    writable[out] = None
                elif self._interleaved.get((out, other)) != distance:
                    if share_memory(everything[out], everything[other]):
                        raise Error(SHARED_OUTS)
                    self._interleaved[out, other] = distance
        results = self._launch(tensors, writable)
        for position, given in enumerate(outs):
            if given is not None and given is not results[position]:
                results[position] = transfer.copy(given, results[position])
        torch._C._increment_version([given for given in outs if given is not None])
        return results

    def _find_hazards(self, everything: Outs, outs: int) -> list[_Hazard]:
        plan, filled = self.plan, {at: x for at, x in enumerate(everything) if x is not None and x.numel()}
        spans = {at: byte_span(x) for at, x in filled.items()}
        return [
            _Hazard(
                out,
                other,
                -spans[other],
                spans[out],
                other >= outs and plan.can_replace(plan.outputs[out], plan.inputs[other - outs]),
            )
            for out in filled.keys() & range(outs)
            for other, tensor in filled.items()
            if other != out and tensor.device == filled[out].device
        ]
