"""How a window slides over the spatial dims of `x[N, C, ...]`: what convolution and pooling share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dnnc.errors import Error
from dnnc.ir.expr import Shape, Size, is_nonnegative
from dnnc.ir.graph import Node, Number
from dnnc.ir.views import view

_MOST_SETTING = 1 << 20


@dataclass(frozen=True)
class Slide:
    """Along one dim."""

    kernel: int
    stride: int
    before: int
    after: int
    dilation: int

    @property
    def overhang(self) -> int:
        """How much longer the input is than the stretch that the windows' starts lie in."""
        return (self.kernel - 1) * self.dilation - self.before - self.after

    def position(self, place: Size, tap: Size) -> Size:
        return place * self.stride + tap * self.dilation - self.before

    def places(self, extent: Size) -> Size:
        if not is_nonnegative(extent - self.overhang - 1) and int(extent) <= self.overhang:
            padded = int(extent) + self.before + self.after
            raise Error(f"a window that spans {padded - extent + self.overhang + 1} does not fit in {padded} elements")
        return (extent - self.overhang - 1) // self.stride + 1

    def extent(self, places: Size) -> Size:
        """The least that has so many places."""
        extent = (places - 1) * self.stride + self.overhang + 1
        if not is_nonnegative(extent - 1) and int(extent) < 1:
            raise Error(f"the padding leaves nothing of {int(extent) + self.before + self.after} elements")
        return extent

    @property
    def period(self) -> int:
        """The distance between the taps that can reach one position."""
        return self.stride // math.gcd(self.stride, self.dilation)


def slides_of(
    x: Node,
    kernel: Sequence[Size],
    stride: Sequence[int],
    padding: Sequence[int],
    padding_after: Sequence[int] | None,
    dilation: Sequence[int],
) -> list[Slide]:
    """One entry serves all the dims. Padding below 0 crops."""
    if not 3 <= x.rank <= 5:
        raise Error(f"x must be [N, C] and 1 to 3 spatial dims, not {list(x.shape)}")
    dims, after = x.rank - 2, padding if padding_after is None else padding_after
    settings = {"kernel": kernel, "stride": stride, "padding": padding, "padding_after": after, "dilation": dilation}
    for name, entries in settings.items():
        least = -_MOST_SETTING if name.startswith("padding") else 1
        if len(entries) not in (1, dims) or not all(least <= int(n) <= _MOST_SETTING for n in entries):
            raise Error(f"{name} needs {dims} entries from {least} to {_MOST_SETTING}, not {list(entries)}")
    return [Slide(*(int(entries[dim % len(entries)]) for entries in settings.values())) for dim in range(dims)]


def spatial(x: Node) -> Shape:
    """An image's sizes are constants, since each address divides by them. A sequence's length need not be."""
    return x.shape[2:] if x.rank == 3 else tuple(map(int, x.shape[2:]))


def neighbourhoods(x: Node, slides: Sequence[Slide], places: Shape, fill: Number = 0) -> Node:
    """`[N, C, places..., taps...]`"""

    def index(i: Shape) -> Iterable[Size]:
        return (*i[:2], *map(Slide.position, slides, i[2 : x.rank], i[x.rank :]))

    return view(x, (*x.shape[:2], *places, *(slide.kernel for slide in slides)), index, fill)
