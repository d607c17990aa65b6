"""The tracer of `dnnc.jit`, on Dynamo's fake tensors, which know PyTorch's sizes, strides and aliases."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

import dnnc.ops as ops
from dnnc.api.recording import StandIn
from dnnc.errors import Error
from dnnc.frontends.aten import WHOLE, Rule
from dnnc.frontends.backend.layers import LAYERS
from dnnc.frontends.backend.region import Region
from dnnc.frontends.tracing import Tracer

_PRODUCTS = {"convolution", "linear", "addmm", "matmul", "mm", "bmm", "baddbmm", "mv", "dot"}
_MAY_WRAP = {*_PRODUCTS, "add", "sub", "rsub", "neg", "abs", "mul", "pow", "sum", "prod"}
_MAY_WRAP_IN_64_BITS = {"mul", "pow", "prod"}


class RegionTracer(Tracer):
    _whole = WHOLE | LAYERS.keys()

    def __init__(self, region: Region) -> None:
        super().__init__()
        self._region = region

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":
            return op(*args)
        if op.namespace != "aten" or op is torch.ops.aten._is_all_true.default:
            raise Error(f"dnnc has no {op}")
        return self._record(op, args, kwargs or {})

    def _record(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if (name := op.overloadpacket.__name__) in LAYERS and not op._schema.is_mutable:
            return self._apply(LAYERS[name], op, args, kwargs)
        return super()._record(op, args, kwargs)

    def _apply(self, rule: Rule, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        for tensor in pytree.tree_leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor):
                self._region.name_of(tensor)
        expected = op(*args, **kwargs)
        tensors = pytree.tree_leaves(expected)
        for tensor in tensors:
            self._region.admit(tensor)
        _refuse_wrapping(op.overloadpacket.__name__, args, tensors[0])
        for tensor, value in zip(tensors, pytree.tree_leaves(rule(*args, **kwargs, to=expected)), strict=True):
            if not any(tensor is x for x in args):
                self._region.bind(tensor, _as_dtype_of(tensor, value), op.is_view)
        return expected

    def _may_change(self, target: Any) -> bool:
        if isinstance(target, torch.Tensor) and self._region.is_view(target):
            raise Error("it changes a view in place")
        return isinstance(target, torch.Tensor)

    def _assign(self, target: Any, value: StandIn) -> None:
        self._region.assign(target, _as_dtype_of(target, value))


def _as_dtype_of(tensor: torch.Tensor, value: torch.Tensor) -> Any:
    return value if value.dtype == tensor.dtype else ops.reorder(value, dtype=tensor.dtype)


def _refuse_wrapping(name: str, args: Sequence[Any], result: torch.Tensor) -> None:
    """Where PyTorch's integers wrap, dnnc's saturate. Sums in 64 bits are taken not to get that far."""
    if result.is_floating_point() or result.dtype == torch.bool:
        return
    if name == "_to_copy":
        may_wrap = not args[0].is_floating_point() and torch.promote_types(args[0].dtype, result.dtype) != result.dtype
    else:
        may_wrap = name in (_MAY_WRAP_IN_64_BITS if result.dtype == torch.int64 else _MAY_WRAP)
    if may_wrap:
        raise Error(f"PyTorch's {name} wraps around in {result.dtype}, and dnnc's saturates")
