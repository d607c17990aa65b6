"""Ops that make a tensor from sizes, or rearrange one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnc.frontends.onnx.builder import Builder
from dnnc.frontends.onnx.constants import Constant, integers, sizes
from dnnc.frontends.onnx.rules.moves import counting, expanded, joined, positions
from dnnc.frontends.onnx.rules.table import RULES, choice, rule_for
from dnnc.frontends.onnx.values import Value
from dnnc.ir.dtypes import F32, S64, DType
from dnnc.ir.expr import ceildiv, product
from dnnc.ir.views import normalize_axis

RULES |= {
    "Size": lambda x: x.builder.full(product(x.shape), S64),
    "Expand": lambda x, shape: expanded(x, sizes(shape)),
    "Concat": lambda *parts, axis: joined(parts, axis),
    "Transpose": lambda x, perm=None: x.transpose(*perm or reversed(range(x.rank))),
    "Flatten": lambda x, axis=1: x.reshape(product(x.shape[:axis]), product(x.shape[axis:])),
}


@rule_for("Constant")
def _constant(
    builder: Builder,
    result: DType,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: float = 0,
    value_floats: Sequence[float] | None = None,
    value_int: int = 0,
    value_ints: Sequence[int] | None = None,
) -> Value:
    if (numbers := value_ints if value_floats is None else value_floats) is not None:
        return builder.weight(np.array(numbers), result)
    return value or sparse_value or builder.full(value_int or value_float, result)


@rule_for("ConstantOfShape")
def _constant_of_shape(shape: Value, value: Value | None = None) -> Value:
    return expanded(value.reshape() if value else shape.builder.full(0, F32), sizes(shape))


@rule_for("Shape")
def _shape(x: Value, start: int = 0, end: int | None = None) -> Value:
    return joined([x.builder.full(n, S64, [1]) for n in x.shape[start:end]] or [x.builder.full(0, S64, [0])], 0)


@rule_for("Range")
def _range(start: Value, limit: Value, delta: Value, stash_type: int = 1) -> Value:
    if start.dtype.is_float:
        (count,) = sizes(((limit - start) / delta).op("ceil"))
    else:
        (first,), (end,), (step,) = sizes(start), sizes(limit), integers(delta)
        count = ceildiv(end - first, step) if step > 0 else ceildiv(first - end, -step)
    return (
        counting(start.builder, max(count, 0) if isinstance(count, int) else count) * delta.reshape() + start.reshape()
    )


@rule_for("EyeLike")
def _eye_like(x: Value, k: int = 0, dtype: int = 0) -> Value:
    return positions(x, 1).equals(positions(x, 0) + k)


@rule_for("Trilu")
def _trilu(x: Value, k: Value | None = None, upper: int = 1) -> Value:
    above, diagonal = positions(x, -1) - positions(x, -2), k.reshape() if k else 0
    return (above < diagonal if upper else above > diagonal).select(0, x, x.dtype)


@rule_for("Reshape")
def _reshape(x: Value, shape: Constant, allowzero: int = 0) -> Value:
    dims = [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(sizes(shape))]
    if dims.count(-1) == 1:
        known, own = [n for n in dims if n != -1], list(x.shape)
        for shared in [n for n in known if n != 0]:
            if shared in own:
                known.remove(shared)
                own.remove(shared)
        dims[dims.index(-1)] = product(own) // product(known)
    return x.reshape(*dims)


@rule_for("Squeeze")
def _squeeze(x: Value, axes: Constant | None = None) -> Value:
    dims = [dim for dim, n in enumerate(x.shape) if int(n) == 1] if axes is None else list(map(x.axis, integers(axes)))
    for dim in dims:
        x = x.with_extent(dim, 1)
    return x.reshape(*(n for dim, n in enumerate(x.shape) if dim not in dims))


@rule_for("Unsqueeze")
def _unsqueeze(x: Value, axes: Constant) -> Value:
    shape, dims = list(x.shape), integers(axes)
    for dim in sorted(normalize_axis(dim, x.rank + len(dims)) for dim in dims):
        shape.insert(dim, 1)
    return x.reshape(*shape)


@rule_for("Tile")
def _tile(x: Value, repeats: Value) -> Value:
    pairs = list(zip(sizes(repeats), x.shape, strict=True))
    spread = x.reshape(*(n for count, extent in pairs for n in ((extent,) if count == 1 else (1, extent))))
    tiled = expanded(spread, [n for count, extent in pairs for n in ((extent,) if count == 1 else (count, extent))])
    return tiled.reshape(*map(product, pairs))


def _blocks(mode: str) -> bool:
    """Whether the channels are `[rows, columns, C]`, and not `[C, rows, columns]`."""
    return choice("mode", mode, {"DCR": True, "CRD": False})


@rule_for("DepthToSpace")
def _depth_to_space(x: Value, blocksize: int, mode: str = "DCR") -> Value:
    (n, channels, h, w), b = x.shape, blocksize
    c = channels // (b * b)
    split = x.reshape(n, b, b, c, h, w).transpose(0, 3, 1, 2, 4, 5) if _blocks(mode) else x.reshape(n, c, b, b, h, w)
    return split.transpose(0, 1, 4, 2, 5, 3).reshape(n, c, h * b, w * b)


@rule_for("SpaceToDepth")
def _space_to_depth(x: Value, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if _blocks(mode) else (0, 1, 3, 5, 2, 4)
    return x.reshape(n, c, h // b, b, w // b, b).transpose(*order).reshape(n, c * b * b, h // b, w // b)
