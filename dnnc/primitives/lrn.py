"""Local response normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dnnc.errors import Error
from dnnc.ir.graph import Node
from dnnc.ir.maps import apply, to_float
from dnnc.ir.reductions import over_windows
from dnnc.ir.views import windows
from dnnc.primitives.registry import primitive

_MOST_SIZE = 4096

Region = Literal["across_channels", "within_channel"]


@primitive
def lrn(
    x: Node,
    size: int,
    alpha: float,
    beta: float,
    k: float,
    region: Region = "across_channels",
    window: Sequence[int] | None = None,
) -> Node:
    """`x * (k + alpha / n * s) ** -beta`, where `s` sums `x * x` over a window and `n` is `size` for each of its dims.

    The window reaches `(size - 1) // 2` each way, unless `window = [before, after]` says otherwise.
    """
    norm = _Normalizer.of(x, size, alpha, k, region, window)
    x = to_float(x)
    return x * norm.power(x, -beta)


@primitive
def lrn_backward(
    x: Node,
    dy: Node,
    size: int,
    alpha: float,
    beta: float,
    k: float,
    region: Region = "across_channels",
    window: Sequence[int] | None = None,
) -> Node:
    """The gradient of `lrn`'s input, from that input and the result's gradient."""
    if dy.shape != x.shape:
        raise Error(f"dy must have x's shape, {list(x.shape)}, not {list(dy.shape)}")
    norm = _Normalizer.of(x, size, alpha, k, region, window)
    x = to_float(x)
    influence = norm.window_sum(dy * x * norm.power(x, -beta - 1), norm.after, norm.before)
    return dy * norm.power(x, -beta) - (2 * norm.scale * beta) * x * influence


@dataclass(frozen=True)
class _Normalizer:
    axes: range
    before: int
    after: int
    scale: float
    k: float

    @staticmethod
    def of(x: Node, size: int, alpha: float, k: float, region: Region, window: Sequence[int] | None) -> _Normalizer:
        if not 3 <= x.rank <= 5:
            raise Error(f"lrn takes a tensor of 3 to 5 dims, not {x.rank}")
        if not 1 <= size <= _MOST_SIZE:
            raise Error(f"size must be from 1 to {_MOST_SIZE}, not {size}")
        reach = [(size - 1) // 2] * 2 if window is None else window
        if len(reach) != 2 or not all(0 <= side <= _MOST_SIZE for side in reach):
            raise Error(f"window must be [before, after], both from 0 to {_MOST_SIZE}, not {list(reach)}")
        axes = range(1, 2) if region == "across_channels" else range(2, x.rank)
        return _Normalizer(axes, reach[0], reach[1], alpha / size ** len(axes), k)

    def window_sum(self, x: Node, before: int, after: int) -> Node:
        return over_windows("add", windows(x, self.axes, before, after), len(self.axes))

    def power(self, x: Node, exponent: float) -> Node:
        base = self.k + self.scale * self.window_sum(x * x, self.before, self.after)
        is_normal = self.k > 1e-30 and self.scale >= 0 and exponent != 0
        return apply("fast_pow" if is_normal else "pow", base, exponent)
