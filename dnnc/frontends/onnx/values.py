"""The tensors that rules compute with. Each operation on them adds a statement."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from dnnc.ir.dtypes import BOOL, F32, F64, S64, DType
from dnnc.ir.expr import Shape, Size, Symbol, only_atom
from dnnc.ir.graph import Node
from dnnc.ir.views import normalize_axis, replaced

if TYPE_CHECKING:
    from dnnc.frontends.onnx.builder import Builder


class Tie(Exception):
    """Inputs' dims must equal these sizes. The import starts again with them so."""

    def __init__(self, ties: Sequence[tuple[Symbol, Size]]) -> None:
        self.ties = ties


@dataclass(eq=False)
class Value:
    """Its operators give f32, f64 or s64, so that a rule rounds only at its end."""

    builder: Builder
    name: str
    node: Node
    inputs: frozenset[str] = frozenset()
    """Those whose values it depends on."""
    reads_dims: bool = False
    is_zero: bool = False
    """Whether it is a weight of integers that are all 0."""

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def rank(self) -> int:
        return self.node.rank

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def is_shape_arithmetic(self) -> bool:
        return self.reads_dims and not self.inputs

    def axis(self, axis: int) -> int:
        return normalize_axis(axis, self.rank)

    def op(self, op: str, /, *operands: Operand | None, **named: Any) -> Value:
        return self.builder.op(op, self, *operands, **named)

    def to(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else self.op("reorder", dtype=dtype)

    def wide(self) -> Value:
        return self.to(wide(self))

    def reshape(self, *shape: Size) -> Value:
        return self if shape == self.shape else self.op("reshape", shape=shape)

    def transpose(self, *order: int) -> Value:
        return self if order == tuple(range(self.rank)) else self.op("transpose", order=order)

    def with_extent(self, axis: int, extent: Size) -> Value:
        """For a dim that has that size under another name or formula. A call at which it does not is refused."""
        own = self.shape[axis]
        if own == extent or (isinstance(own, int) and isinstance(extent, int)):
            return self
        for a, b in ((own, extent), (extent, own)):
            if isinstance(symbol := only_atom(a), Symbol) and (isinstance(b, int) or isinstance(only_atom(b), Symbol)):
                self.builder.ties.append((symbol, b))
                if b in (0, 1):  # it would change how the dim broadcasts
                    raise Tie(self.builder.ties)
                break
        return self.reshape(*replaced(self.shape, self.axis(axis), extent))

    def __add__(self, other: Operand) -> Value:
        return pointwise("add", self, other)

    __radd__ = __add__

    def __sub__(self, other: Operand) -> Value:
        return pointwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return pointwise("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return pointwise("mul", self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Value:
        return pointwise("div", self, other, dtype=wide(self, other, 1.0))

    def __rtruediv__(self, other: Operand) -> Value:
        return pointwise("div", other, self, dtype=wide(self, other, 1.0))

    def __abs__(self) -> Value:
        return pointwise("abs", self)

    def __lt__(self, other: Operand) -> Value:
        return pointwise("lt", self, other, dtype=BOOL)

    def __gt__(self, other: Operand) -> Value:
        return pointwise("gt", self, other, dtype=BOOL)

    def __and__(self, other: Value) -> Value:
        return pointwise("min", self, other, dtype=BOOL)

    def equals(self, other: Operand) -> Value:
        return pointwise("eq", self, other, dtype=BOOL)

    def select(self, chosen: Operand, otherwise: Operand, dtype: DType | None = None) -> Value:
        return pointwise("select", chosen, otherwise, self, dtype=dtype or wide(chosen, otherwise))

    def clamp(self, low: Operand, high: Operand) -> Value:
        return pointwise("min", pointwise("max", self, low), high)


Operand: TypeAlias = Value | Size | float


def wide(*operands: Operand) -> DType:
    dtypes = [x.dtype if isinstance(x, Value) else F32 if isinstance(x, float) else S64 for x in operands]
    return F64 if F64 in dtypes else F32 if any(dtype.is_float for dtype in dtypes) else S64


def pointwise(op: str, *operands: Operand, dtype: DType | None = None) -> Value:
    """An elementwise primitive, of at least one value."""
    values = broadcastable([x for x in operands if isinstance(x, Value)])
    builder = values[0].builder
    fitted = [values.pop(0) if isinstance(x, Value) else x for x in operands]
    return builder.op(op, *fitted, dtype=dtype or wide(*operands))


def broadcastable(values: Sequence[Value], skipped: int = 0) -> list[Value]:
    """With one name for each dim, but for the last few. Dims that differ are taken to be equal, and not to be 1."""
    result = list(values)
    for axis in range(-max(x.rank for x in values), -skipped):
        long = [at for at, x in enumerate(result) if x.rank >= -axis and x.shape[axis] != 1]
        for at in long[1:]:
            result[at] = result[at].with_extent(axis, result[long[0]].shape[axis])
    return result
