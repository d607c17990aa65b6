"""Element types."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from dnnc.errors import Error


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    bits: int
    storage: torch.dtype
    limits: tuple[int, int] | None = None
    """The least and the greatest value of an integer type."""

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    @property
    def is_float(self) -> bool:
        return self.limits is None

    @property
    def is_nibble(self) -> bool:
        return self.bits == 4

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize

    @property
    def arithmetic(self) -> DType:
        """The narrowest type that kernels compute in and that holds every value of this one."""
        if self.bits >= 32:
            return self
        return F32 if self.is_float else S32

    def holds(self, other: DType) -> bool:
        """Whether converting from `other` changes no value."""
        if self.limits is not None:
            return other.limits is not None and self.limits[0] <= other.limits[0] and other.limits[1] <= self.limits[1]
        return self is other or (self.bits >= 32 and other.bits < self.bits)


F64 = DType("f64", 64, torch.float64)
F32 = DType("f32", 32, torch.float32)
F16 = DType("f16", 16, torch.float16)
BF16 = DType("bf16", 16, torch.bfloat16)
F8_E4M3 = DType("f8_e4m3", 8, torch.float8_e4m3fn)
F8_E5M2 = DType("f8_e5m2", 8, torch.float8_e5m2)
S64 = DType("s64", 64, torch.int64, (-(2**63), 2**63 - 1))
S32 = DType("s32", 32, torch.int32, (-(2**31), 2**31 - 1))
S8 = DType("s8", 8, torch.int8, (-128, 127))
U8 = DType("u8", 8, torch.uint8, (0, 255))
S4 = DType("s4", 4, torch.uint8, (-8, 7))
U4 = DType("u4", 4, torch.uint8, (0, 15))
BOOL = DType("bool", 1, torch.bool, (0, 1))

DTYPES = {dtype.name: dtype for dtype in (F64, F32, F16, BF16, F8_E4M3, F8_E5M2, S64, S32, S8, U8, S4, U4, BOOL)}
_BY_STORAGE = {dtype.storage: dtype for dtype in DTYPES.values() if not dtype.is_nibble}


def from_torch(dtype: torch.dtype) -> DType:
    if dtype not in _BY_STORAGE:
        raise Error(f"{dtype} is not supported; dnnc's types are {', '.join(DTYPES)}")
    return _BY_STORAGE[dtype]
