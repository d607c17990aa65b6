"""How a recurrent layer stores its data and multiplies it: as floats, or quantized to bytes."""

from __future__ import annotations

from dataclasses import dataclass

from dnnc.errors import Error
from dnnc.ir.dtypes import F32, F64, S8, U8, DType
from dnnc.ir.expr import Shape
from dnnc.ir.graph import Node
from dnnc.ir.maps import cast, to_float
from dnnc.ir.products import FpMath, matrix_product
from dnnc.primitives.reduction import reduce
from dnnc.primitives.reorder import dequantize, quantize


@dataclass(frozen=True)
class Floats:
    """States are rounded only as the operand of a product, and as an output."""

    dtype: DType
    fpmath: FpMath

    def require(self, name: str, weights: Node, scale: Node | None, columns: Shape) -> None:
        if not weights.dtype.is_float or scale is not None:
            raise Error(f"x is {self.dtype}, so {name} must be floats too, and have no scale")

    def value(self, stored: Node) -> Node:
        return cast(stored, F64) if self.dtype is F64 else to_float(stored)

    def stored(self, value: Node) -> Node:
        return cast(value, self.dtype)

    def between_steps(self, value: Node) -> Node:
        return value

    def product(self, stored: Node, weights: Node, scale: Node | None) -> Node:
        return matrix_product(stored, weights, self.fpmath)


@dataclass(frozen=True)
class Bytes:
    """The input, the output and `h` share one scale and zero point."""

    dtype: DType
    scale: Node
    zero_point: Node | None

    def require(self, name: str, weights: Node, scale: Node | None, columns: Shape) -> None:
        if weights.dtype is not S8 or scale is None or scale.shape not in ((), columns):
            raise Error(f"x is {self.dtype}, so {name} must be s8, and have a scale of shape [] or {list(columns)}")

    def value(self, stored: Node) -> Node:
        return cast(stored, F32) if stored.dtype.is_float else dequantize(stored, self.scale, self.zero_point)

    def stored(self, value: Node) -> Node:
        return cast(quantize(value, self.scale, self.zero_point), self.dtype)

    def between_steps(self, value: Node) -> Node:
        return self.value(self.stored(value))

    def product(self, stored: Node, weights: Node, scale: Node | None) -> Node:
        assert scale is not None
        # Tensor cores take signed bytes. One sum of the weights makes up for that shift and for the zero point.
        shift = 128 * (self.dtype is U8)
        total = matrix_product(cast(stored - shift, S8), weights)
        if shift or self.zero_point is not None:
            offset = shift if self.zero_point is None else shift - self.zero_point
            total = total + offset * reduce(weights, "sum", [0])
        return to_float(total) * (self.scale * scale)


def arithmetic_of(x: Node, fpmath: FpMath, scale: Node | None = None, zero_point: Node | None = None) -> Floats | Bytes:
    if x.dtype.is_float and scale is None and zero_point is None:
        return Floats(x.dtype, fpmath)
    if x.dtype not in (S8, U8) or scale is None:
        raise Error(f"x must be floats, or s8 or u8 with a data_scale; it is {x.dtype}")
    if scale.rank or (zero_point is not None and zero_point.rank):
        raise Error("data_scale and data_zero_point must be scalars")
    return Bytes(x.dtype, to_float(scale), zero_point)
