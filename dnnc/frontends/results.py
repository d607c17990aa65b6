"""The shapes, dtypes and strides that PyTorch gives an op's results, as tensors without data."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.utils import _pytree as pytree

from dnnc.errors import Error
from dnnc.runtime.buffers import dim_order

_KEEP_THEIR_SIZES = {"_softmax", "_log_softmax", "mm", "bmm", "addmm", "cat"}
_MOST_ELEMENTS = 1 << 14


def expected_results(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """PyTorch's first op on meta tensors imports Dynamo, which takes over a second, so common ones run in miniature."""
    name = op.overloadpacket.__name__
    is_common = name in _KEEP_THEIR_SIZES or {torch.Tag.pointwise, torch.Tag.reduction}.intersection(op.tags)
    if is_common and (kwargs.get("correction") or 0) <= 1:
        with contextlib.suppress(RuntimeError, IndexError, KeyError):  # then the real sizes tell
            return _in_miniature(op, args, kwargs)
    metas, options = pytree.tree_map_only(torch.Tensor, _meta, (args, kwargs))
    try:
        result = op(*metas, **{key: "meta" if key == "device" else value for key, value in options.items()})
    except (RuntimeError, IndexError, TypeError) as error:
        raise Error(f"{name}: {error}") from None
    if name == "convolution":  # whose layout only a real device picks
        formats = {suggest_memory_format(x) for x in metas[:2]} - {torch.contiguous_format}
        return torch.empty_like(result, memory_format=formats.pop()) if formats else result
    return result


def _in_miniature(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Equal sizes stay equal, and others different. Each size of a result is an operand's, but along a `cat`."""
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    real = dict(enumerate(dict.fromkeys([0, 1, *(extent for tensor in tensors for extent in tensor.shape)])))
    small = {extent: number for number, extent in real.items()}

    def shrunk(x: torch.Tensor) -> torch.Tensor:
        if math.prod(shape := [small[extent] for extent in x.shape]) > _MOST_ELEMENTS:
            raise IndexError
        return torch.empty_permuted(shape, _plain_order(x), dtype=x.dtype, device="cpu").fill_(1)

    def grown(y: torch.Tensor) -> torch.Tensor:
        joined = (*args, 0)[1] % y.dim() if op is torch.ops.aten.cat.default else None
        shape = [sum(x.shape[dim] for x in tensors) if dim == joined else real[n] for dim, n in enumerate(y.shape)]
        return torch.empty_permuted(shape, _plain_order(y), dtype=y.dtype, device="meta")

    operands, options = pytree.tree_map_only(torch.Tensor, shrunk, (args, kwargs))
    return pytree.tree_map(grown, op(*operands, **options))


def _plain_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """PyTorch's choice of a layout also heeds the strides of unit and of broadcast dims, which a miniature lacks."""
    strides = [tensor.stride(dim) for dim in dim_order(tensor)]
    if 0 in strides or strides != sorted(strides, reverse=True):
        raise IndexError
    return dim_order(tensor)


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
