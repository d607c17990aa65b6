"""PyTorch's dynamic sizes. Each has a hint, its value in the call that is being traced."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from dnnc.api.recording import StandIn
from dnnc.errors import Error
from dnnc.ir import expr
from dnnc.ir.expr import Digit, Size, Symbol

_TYPICAL_SIZE = 61


def hint(size: int | torch.SymInt) -> int:
    """Unlike `int`, it leaves the size dynamic. One that depends on a tensor's values gets a typical one."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    if not statically_known_true(size >= 1):  # an empty dim is a constant of the kernels
        raise Error("dnnc cannot be traced at a size that depends on a tensor's values and may be 0")
    known, formula = size.node.shape_env.backed_var_to_val, size.node.expr
    return int(formula.subs({symbol: known.get(symbol, _TYPICAL_SIZE) for symbol in formula.free_symbols}))


def at_hints(tensor: torch.Tensor) -> torch.Tensor:
    shape, strides = (list(map(hint, sizes)) for sizes in (tensor.shape, tensor.stride()))
    return StandIn.without_data(shape, strides, tensor.dtype, tensor.device)


def evaluate(size: Size, bindings: Mapping[Symbol, Any]) -> Any:
    """In the arithmetic of the bound values, which may be dynamic."""

    def value(atom: Any) -> Any:
        if not isinstance(atom, Digit):
            return bindings[atom]
        quotient = evaluate(atom.base, bindings) // evaluate(atom.divisor, bindings)
        return quotient if atom.modulus is None else quotient % evaluate(atom.modulus, bindings)

    return sum(math.prod(map(value, atoms)) * coefficient for atoms, coefficient in expr.terms(size).items())
