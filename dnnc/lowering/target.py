"""What lowering knows of the machine and of the call."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass

import triton

from dnnc.ir.dtypes import DType
from dnnc.ir.expr import Shape, Size, Symbol, evaluate, merge_digits, product, total

SECTOR_BYTES = 32
VECTOR_BYTES = 16

GUESSES_FIRST_AXIS = triton.__version__.startswith("3.6.")
"""Where no axis of an access is provably contiguous, Triton 3.6 lays threads along the first, and 3.9 the last."""


@dataclass(frozen=True)
class Target:
    """A kind of GPU. The defaults are an H100's; the interpreter runs the kernels made for it."""

    name: str = "NVIDIA H100 80GB HBM3"
    capability: int = 90
    multiprocessors: int = 132
    l2_bytes: int = 50 << 20
    shared_bytes: int = 227 << 10
    bytes_per_us: float = 3e6
    """What a large copy reads and writes."""

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_wide_products(self) -> bool:
        """Whether its tensor cores take 64 rows at once, from shared memory, and are about twice as fast for it."""
        return 90 <= self.capability < 120

    def clusters_at_once(self, size: int) -> int:
        """About so many, of blocks that each fill a multiprocessor.

        A cluster lies within one group of multiprocessors. Most groups have 16, and a dozen fit only pairs.
        """
        if size > 1 and (self.capability < 90 or size > 16):
            return 0
        groups, rest = divmod(max(self.multiprocessors - 12, 0), 16)
        return self.multiprocessors // size if size <= 2 else groups * (16 // size) + rest // size


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: DType
    shape: Shape
    strides: Shape
    aligned: bool = True
    """Whether it starts on a 16-byte boundary."""
    zeroed: bool = False

    @staticmethod
    def dense(name: str, dtype: DType, shape: Shape, order: tuple[int, ...] | None = None) -> Buffer:
        dims = list(range(len(shape)) if order is None else order)
        strides = (product(shape[inner] or 1 for inner in dims[dims.index(dim) + 1 :]) for dim in range(len(shape)))
        return Buffer(name, dtype, shape, tuple(strides))

    def offset(self, index: Shape) -> Size:
        return merge_digits(total(i * stride for i, stride in zip(index, self.strides, strict=True)))

    @property
    def span(self) -> Size:
        return self.offset(tuple(extent - 1 for extent in self.shape)) + 1


@dataclass(frozen=True)
class Buckets:
    """Each run-time size rounded up. A kernel is right for all sizes up to these."""

    ceilings: Mapping[Symbol, int]

    @staticmethod
    def of(sizes: Mapping[Symbol, int], batches: Container[Symbol]) -> Buckets:
        """To powers of two. A recurrence deals its batch out to one wave of blocks, so that gets steps between."""

        def ceiling(symbol: Symbol, size: int) -> int:
            step = next_power_of_two(size)
            step = max(step // 8, 16) if symbol in batches and size > 32 else step
            return math.ceil(size / step) * step

        return Buckets({symbol: ceiling(symbol, size) for symbol, size in sizes.items()})

    def most(self, size: Size) -> int:
        return evaluate(size, self.ceilings)

    def least(self, size: Size) -> int:
        return evaluate(size, {symbol: ceiling // 2 + 1 for symbol, ceiling in self.ceilings.items()})


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
