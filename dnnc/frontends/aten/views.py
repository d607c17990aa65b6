"""Ops that rearrange a tensor, or join several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import dnnc.ops as ops
from dnnc.errors import Error
from dnnc.frontends.aten.table import Tensor, rule_for, stored


@rule_for("view", "_unsafe_view", "unsqueeze", "squeeze")
def _reshape(x: Tensor, *_: Any, to: Tensor) -> Any:
    if x.dtype != to.dtype:
        raise Error("dnnc.jit cannot view a tensor's bytes as another dtype")
    return ops.reshape(x, to.shape)


@rule_for("expand")
def _expand(x: Tensor, *_: Any, to: Tensor, implicit: bool = False) -> Any:
    return ops.broadcast(x, to.shape)


@rule_for("transpose", "t")
def _transpose(x: Tensor, first: int = 0, second: int = -1, *, to: Tensor) -> Any:
    order = list(range(x.dim()))
    if order:
        order[first], order[second] = order[second], order[first]
    return ops.transpose(x, order)


@rule_for("slice")
def _slice(
    x: Tensor, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1, *, to: Tensor
) -> Any:
    return ops.slice(x, dim, start or 0, None if stop is None or stop >= x.shape[dim] else stop, step)


@rule_for("select")
def _select(x: Tensor, dim: int, index: int, *, to: Tensor) -> Any:
    return ops.reshape(ops.slice(x, dim, index, index + 1 or None), to.shape)


@rule_for("split", "split_with_sizes", "unsafe_split")
def _split(x: Tensor, _: Any, dim: int = 0, *, to: Sequence[Tensor]) -> Any:
    sizes = [part.shape[dim] for part in to]
    return [ops.slice(x, dim, sum(sizes[:at]), sum(sizes[: at + 1])) for at in range(len(sizes))]


@rule_for("constant_pad_nd")
def _pad(x: Tensor, widths: Sequence[int], value: float = 0, *, to: Tensor) -> Any:
    untouched = [0] * (x.dim() - len(widths) // 2)
    return ops.pad(x, [*untouched, *widths[-2::-2]], [*untouched, *widths[::-2]], stored(value, to), dtype=to.dtype)


@rule_for("cat")
def _cat(parts: Sequence[Tensor], dim: int = 0, *, to: Tensor) -> Any:
    # PyTorch skips an empty vector, whatever the others' shapes.
    return ops.concat([ops.reorder(x, dtype=to.dtype) for x in parts if x.dim() == to.dim()], axis=dim)


@rule_for("channel_shuffle")
def _channel_shuffle(x: Tensor, groups: int, *, to: Tensor) -> Any:
    return ops.shuffle(x, 1, x.shape[1] // groups)
