"""Torch tensors as buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch._C._dynamo import guards

from dnnc.errors import Error
from dnnc.ir import expr
from dnnc.ir.expr import Size, Symbol
from dnnc.ir.graph import Node
from dnnc.lowering.target import VECTOR_BYTES, Buffer
from dnnc.runtime.straight import define, listed

_MOST_CONSTANT_STRIDE = 8
_PAST_ANY_OFFSET = 1 << 44
"""A tensor whose memory was freed has its offset for an address."""
_Guard: Any = guards.TensorGuards
_empty_strided_cuda: Any = vars(guards)["_empty_strided_cuda"]


def signature(tensors: Sequence[torch.Tensor]) -> Callable[[Sequence[torch.Tensor]], bool]:
    """Tells whether other tensors are all that a call prepared for these assumes."""
    names: dict[str, object] = {"has_memory": has_memory}
    tests = []
    for at, x in enumerate(tensors):
        # Dynamo's guard compares type, dispatch keys, dtype, device, shape, strides and requires_grad, in C++.
        # One guard over all the tensors would refuse a tensor that is given twice.
        names[f"check{at}"] = _Guard(x, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        tests += [f"check{at}(x{at})", f"(at := x{at}.data_ptr()) % {VECTOR_BYTES} == {x.data_ptr() % VECTOR_BYTES}"]
        tests += [f"(at > {_PAST_ANY_OFFSET} or has_memory(x{at}))"] * (x.numel() > 0)
    body = [f"[{listed('x', range(len(tensors)))}] = tensors", f"return {' and '.join(tests) or True}"]
    return define("tensors", body, names)


def has_memory(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().data_ptr() != 0


def dim_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Outermost in memory first. The strides of unit and of broadcast dims say nothing, so they keep their places."""
    order = list(range(tensor.dim()))
    moving = [dim for dim in order if tensor.shape[dim] > 1 and tensor.stride(dim)]
    for place, dim in zip(moving, sorted(moving, key=lambda dim: -tensor.stride()[dim]), strict=True):
        order[place] = dim
    return tuple(order)


def describe(name: str, node: Node, tensor: torch.Tensor, sizes: dict[Symbol, int]) -> Buffer:
    """Strides as products of the node's sizes where they are that. Others become further symbols in `sizes`."""
    strides: list[Size] = [0] * node.rank
    dense: Size = 1
    for dim in reversed(dim_order(tensor)):
        actual = tensor.stride(dim)
        if node.shape[dim] == 1 or tensor.numel() == 0 or (actual == 0 and tensor.shape[dim] > 1):
            continue
        if tensor.shape[dim] == 1 or actual == expr.evaluate(dense, sizes):
            strides[dim] = dense
        elif actual <= _MOST_CONSTANT_STRIDE:
            strides[dim] = actual
        else:
            symbol, step = Symbol(f"{name} stride {len(sizes)}"), math.gcd(actual, VECTOR_BYTES)
            sizes[symbol], strides[dim] = actual // step, expr.of(symbol) * step
        dense = strides[dim] * node.shape[dim]
    return Buffer(name, node.dtype, node.shape, tuple(strides), tensor.data_ptr() % VECTOR_BYTES == 0)


class Allocation:
    """Makes tensors for a buffer at given sizes."""

    def __init__(self, buffer: Buffer, sizes: Mapping[Symbol, int], device: torch.device) -> None:
        self.shape, self.strides = (
            tuple(expr.evaluate(n, sizes) for n in part) for part in (buffer.shape, buffer.strides)
        )
        self.dtype, self.device, self.zeroed = buffer.dtype.storage, device, buffer.zeroed

    def quick(self) -> Callable[[], torch.Tensor]:
        """For the current GPU only."""
        empty = partial(_empty_strided_cuda, self.shape, self.strides, self.dtype)
        return (lambda: empty().zero_()) if self.zeroed else empty

    def __call__(self) -> torch.Tensor:
        try:
            tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        except RuntimeError as error:
            if self.device.type == "cuda":
                raise  # callers of PyTorch code catch its own OutOfMemoryError
            raise Error(f"a {self.dtype} tensor of shape {list(self.shape)} does not fit in memory") from error
        return tensor.zero_() if self.zeroed else tensor


def byte_span(tensor: torch.Tensor) -> int:
    """From the first byte to the last, of a tensor that has any."""
    span = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    return span * tensor.itemsize


def share_memory(first: Any, second: Any) -> bool:
    """Exactly, so that two tensors may interleave. NumPy solves this from the addresses, and reads nothing."""

    def array(x: torch.Tensor) -> Any:
        layout = {"shape": x.shape, "strides": tuple(n * x.itemsize for n in x.stride()), "typestr": f"|V{x.itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (x.data_ptr(), True), "version": 3}))

    return np.shares_memory(array(first), array(second))


def overlaps_itself(tensor: torch.Tensor) -> bool:
    reached = 1
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if extent > 1 and stride < reached:
            return tensor.numel() > 0
        reached += stride * (extent - 1)
    return False
