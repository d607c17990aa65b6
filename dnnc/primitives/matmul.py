"""Matrix products."""

from __future__ import annotations

from typing import Literal

from dnnc.errors import Error
from dnnc.ir.dtypes import BF16, F16, F32
from dnnc.ir.graph import Dot, Node
from dnnc.ir.maps import cast
from dnnc.primitives.registry import primitive


@primitive
def matmul(a: Node, b: Node, fpmath: Literal["f32", "tf32"] = "f32") -> Node:
    """The product of two matrices of f32, f16 or bf16, summed in f32. For now it runs only in a `scan`'s cell."""
    if a.rank != 2 or b.rank != 2 or a.shape[1] != b.shape[0]:
        raise Error(f"cannot multiply {list(a.shape)} by {list(b.shape)}; matmul takes [M, K] and [K, N]")
    if not {a.dtype, b.dtype} <= {F32, F16, BF16}:
        raise Error(f"matmul takes f32, f16 and bf16, not {a.dtype} and {b.dtype}")
    dtype = a.dtype if a.dtype is b.dtype else F32
    return Dot(F32, (a.shape[0], b.shape[1]), (cast(a, dtype), cast(b, dtype)), fpmath)
