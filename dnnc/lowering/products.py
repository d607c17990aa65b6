"""One step of a matrix product, for every schedule that has one."""

from __future__ import annotations

from dnnc.ir.dtypes import F32, F64
from dnnc.ir.expr import Size
from dnnc.ir.graph import Dot
from dnnc.lowering.builder import Builder
from dnnc.lowering.kernel import Axis, Operand
from dnnc.lowering.scalars import convert

LEAST_TILE = 16
"""Tensor cores take nothing smaller."""


LOADED_BYTES_PER_US = 5e4
"""What one block gets from the L2 cache."""

_FLOPS_PER_US = {1: 11e6, 2: 5.5e6, 4: 2e6}
_PLAIN_FLOPS_PER_US = 3e5


def is_plain(node: Dot) -> bool:
    """Whether it is too precise for the fast tensor cores."""
    return node.operands[0].dtype.bits >= 32 and node.precision == "full"


def flops_per_microsecond(node: Dot) -> float:
    """Of one multiprocessor."""
    return _PLAIN_FLOPS_PER_US if is_plain(node) else _FLOPS_PER_US[node.operands[0].dtype.itemsize]


def is_computed_transposed(rows: int, columns: int) -> bool:
    """The fast instructions take at least 64 rows, which a wide, flat tile has only when transposed."""
    return rows < 64 <= columns


def least_depth(node: Dot) -> int:
    return LEAST_TILE * (2 if node.operands[0].dtype.itemsize == 1 else 1)


def multiply_add(
    builder: Builder,
    node: Dot,
    factors: tuple[Operand, Operand],
    total: Operand,
    depth: Size,
    axes: tuple[Axis, Axis, Axis],
) -> Operand:
    """Adds to `total` the product of two tiles. `axes` are the rows, the depth and the columns."""
    left, right = (prepared(builder, node, factor, depth) for factor in factors)
    total = builder.contract(left, right, total, axes, node.precision)
    return total if is_loaded(builder, left) and is_loaded(builder, right) else awaited(builder, total)


def awaited(builder: Builder, total: Operand) -> Operand:
    """Of a product in a loop, whose first operand is in registers."""
    return builder.apply("awaited", total, name="product") if total.dtype is F32 else total


def prepared(builder: Builder, node: Dot, x: Operand, depth: Size) -> Operand:
    """Lanes past the end of the depth are 0 in both factors, since 0 times junk may be NaN."""
    if (mask := builder.valid(depth)) is not None and not builder.load_as_zero(x, builder.validity(depth)):
        x = convert(builder, builder.select(mask, convert(builder, x, x.dtype.arithmetic), 0), x.dtype)
    if x.dtype is F64 and x.axes and not is_loaded(builder, x):
        return builder.apply("as_if_loaded", x, name="factor")
    return builder.apply("to_tf32", x, name="rounded") if node.precision == "tf32" else x


def is_loaded(builder: Builder, x: Operand) -> bool:
    """Whether it comes straight from memory, and so reaches tensor cores without passing through registers."""
    return builder.load_as_zero(x, ())
