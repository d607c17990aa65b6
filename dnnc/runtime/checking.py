"""Seeded inputs, and how far a result may lie from a reference."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from dnnc.ir.dtypes import BOOL, DType

_F32_SLACK = 1e-4


def random_values(dtype: DType, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """Normal floats, and integers in a byte's range. A lone float is positive: it is most often a scale."""
    if dtype.limits is not None:
        low, high = max(dtype.limits[0], -128), min(dtype.limits[1], 255 if dtype.bits <= 8 else 127)
        kind = torch.uint8 if dtype is BOOL else dtype.storage
        return torch.randint(low, high + 1, shape, generator=generator, device=generator.device, dtype=kind).to(dtype.storage)
    values = torch.randn(shape, generator=generator, device=generator.device)
    return (values.abs() / 64 + 1 / 256 if values.numel() == 1 else values).to(dtype.storage)


def worst_error(got: torch.Tensor, expected: torch.Tensor, dtype: DType, exact: bool = False) -> float:
    """The largest difference, as a share of what is allowed: 1 or less passes.

    A float may be off by two of its last places, plus f32's share of the values' typical size. An integer that was
    rounded from a float may be off by one, rarely, where the float lay next to a tie.
    """
    if got.numel() == 0:
        return 0
    got = got.to(expected.device)
    if not dtype.is_float:
        differs = got != expected
        if exact or not differs.any():
            return float("inf") if differs.any() else 0
        difference = (got.double() - expected.double()).abs() / (1 + _F32_SLACK * expected.double().abs())
        return max(difference.max().item(), (differs.sum().item() - 1) / (0.01 * got.numel()) * (dtype.bits <= 8))
    got, expected = got.double(), expected.double()
    limits = torch.finfo(dtype.storage)
    slack = _F32_SLACK if dtype.bits < 64 else 1e-11
    size = expected.abs().nan_to_num(0, posinf=0)
    allowed = (2 * limits.eps + slack) * size + slack * size.mean() + 2 * limits.eps * limits.tiny
    same = (got == expected.to(dtype.storage).double()) | (got.isnan() & expected.isnan())
    return torch.where(same, 0, ((got - expected).abs() / allowed).nan_to_num(float("inf"))).max().item()
