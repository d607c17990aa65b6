"""The table of rules, and what they share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import dnnc.ops as ops

Tensor = torch.Tensor
Rule = Callable[..., Any]
"""Also takes `to`, the meta tensor that PyTorch would return."""

RULES: dict[str, Rule] = {}
WHOLE: set[str] = set()
"""The ops with a rule that PyTorch would take apart, often differently for each device."""


def rule_for(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def whole_rule_for(*names: str) -> Callable[[Rule], Rule]:
    WHOLE.update(names)
    return rule_for(*names)


def reshaped(x: Any, shape: Sequence[int]) -> Any:
    """A needless reshape could make a named dim a constant."""
    return x if x is None or x.shape == tuple(shape) else ops.reshape(x, shape)


def wide(to: Tensor) -> torch.dtype:
    """For the steps inside one op, which PyTorch does not round."""
    return torch.promote_types(to.dtype, torch.float32) if to.is_floating_point() else torch.int64


def stored(value: Any, to: Tensor) -> Any:
    """A number as PyTorch puts it in a tensor: an integer one truncates."""
    is_integral = not to.is_floating_point() and to.dtype != torch.bool
    return int(value) if is_integral and isinstance(value, float) and math.isfinite(value) else value


def direct(op: str, *parameters: str, **fixed: Any) -> Rule:
    """The tensors go by position, and the numbers after them to these parameters."""

    def rule(x: Any, *rest: Any, to: Tensor) -> Any:
        named = dict(zip(parameters, rest, strict=False))
        return getattr(ops, op)(x, *rest[len(parameters) :], **(fixed | named), dtype=to.dtype)

    return rule
