"""Seeded inputs, and how far a result may lie from a reference."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from dnnc.ir.dtypes import BOOL, F32, DType
from dnnc.ir.graph import Blend, Dot, Map, Node, Reduce

_F32_SLACK = 1e-4
_F64_SLACK = 1e-11
_TIE_SHARE = 0.002
_PIECE = 1 << 24


def random_values(dtype: DType, shape: Sequence[int], generator: torch.Generator, scale: float = 1) -> torch.Tensor:
    """Normal floats, and integers in a byte's range. A lone float is positive: it is most often a scale."""
    if dtype.limits is not None:
        low, high = max(dtype.limits[0], -128), min(dtype.limits[1], 255 if dtype.bits <= 8 else 127)
        kind = torch.uint8 if dtype is BOOL else dtype.storage
        return torch.randint(low, high + 1, shape, generator=generator, device=generator.device, dtype=kind).to(
            dtype.storage
        )
    values = torch.randn(shape, generator=generator, device=generator.device)
    return (values.abs() / 64 + 1 / 256 if values.numel() == 1 else values.mul_(scale)).to(dtype.storage)


class Tolerance:
    """How far two right results of a computation may lie apart.

    Integer work is exact. A float may be off by two of its last places, plus f32's share of the values' typical size.
    Where a float is rounded to an integer, or to a narrow type on the way, one next to a tie may go either way, so a
    few elements may be further off. Attention rounds its weights relative to the greatest score so far, which depends
    on the tiles, so there the share is that of their type.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        read = {operand for node in nodes for operand in node.operands}
        casts = (
            node for node in nodes if isinstance(node, Map) and node.op == "cast" and node.operands[0].dtype.is_float
        )
        self.exact = not any(node.dtype.is_float for node in nodes)
        self.computes_in_f32 = any(node.dtype is F32 and isinstance(node, Map | Reduce | Dot) for node in nodes)
        weights = (node.operands[0].dtype for node in nodes if isinstance(node, Blend))
        self.least_slack = max((2 * torch.finfo(dtype.storage).eps for dtype in weights), default=0)
        self.rounds_on_the_way = any(node in read and not node.dtype.holds(F32) for node in casts)

    def error(self, got: torch.Tensor, expected: torch.Tensor, dtype: DType, noise: float = 0) -> float:
        """The largest difference, as a share of what is allowed, `noise` included: 1 or less passes."""
        if got.numel() == 0:
            return 0
        pieces = (x.detach().to(expected.device).reshape(-1).split(_PIECE) for x in (got, expected))
        return max(self._error(a, b, dtype, noise) for a, b in zip(*pieces, strict=True))

    def _error(self, got: torch.Tensor, expected: torch.Tensor, dtype: DType, noise: float) -> float:
        if self.exact:
            return 0 if torch.equal(got.long(), expected.long()) else math.inf
        got, expected = got.double(), expected.double()
        size = expected.abs().nan_to_num(0, posinf=0)
        if dtype.is_float:
            limits = torch.finfo(dtype.storage)
            slack = max(_F32_SLACK if self.computes_in_f32 or dtype.bits < 64 else _F64_SLACK, self.least_slack)
            allowed = (2 * limits.eps + slack) * size + slack * size.mean() + 2 * limits.eps * limits.tiny + noise
            same = (got == expected.to(dtype.storage).double()) | (got.isnan() & expected.isnan())
        else:
            same = got == expected
            are_rare = (~same).sum() <= 1 + _TIE_SHARE * got.numel()
            allowed = are_rare + _F32_SLACK * size
        errors = torch.where(same, 0, ((got - expected).abs() / allowed).nan_to_num(math.inf, posinf=math.inf))
        outliers = int(_TIE_SHARE * got.numel()) * self.rounds_on_the_way
        return float(errors.topk(outliers + 1).values[-1] if outliers else errors.max())
