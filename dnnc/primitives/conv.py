"""Convolutions in 1 to 3 dims, of floats or of integers of up to 8 bits. A bias is a post-op: `|> add(%bias)`.

`stride`, `padding` and `dilation` have an entry for each spatial dim, or one for all. Dilation 1 is dense, and
`padding_after` is `padding` unless it is given.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dnnc.errors import Error
from dnnc.ir.expr import Shape, Size, ceildiv, product
from dnnc.ir.graph import Custom, Node
from dnnc.ir.maps import cast
from dnnc.ir.products import FpMath, operand_dtype, stacked_product, transposed
from dnnc.ir.reductions import over_windows, reduce
from dnnc.ir.views import own_index, permute, reshape, view
from dnnc.primitives.geometry import Slide, neighbourhoods, slides_of, spatial
from dnnc.primitives.registry import primitive


@primitive
def conv(
    x: Node,
    w: Node,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    padding_after: Sequence[int] | None = None,
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    fpmath: FpMath = "f32",
) -> Node:
    """`x[N, C, ...]` with `w[O, C / groups, k...]`: `[N, O, ...]`."""
    grouped, slides = _in_groups(x, w, groups), slides_of(x, w.shape[2:], stride, padding, padding_after, dilation)
    pair = _Pair(slides, groups, spatial(x), tuple(map(Slide.places, slides, spatial(x))), fpmath)
    return _stated(
        pair.forward(x, grouped),
        (x, grouped),
        lambda dy, x, w: (pair.of_gradients.backward(dy, w), pair.of_gradients.weights(x, dy)),
        fpmath,
    )


@primitive
def deconv(
    x: Node,
    w: Node,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    padding_after: Sequence[int] | None = None,
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    fpmath: FpMath = "f32",
) -> Node:
    """The transpose of a `conv` from the result's shape to `x`'s. As there, `w` is `[O, C / groups, k...]`."""
    grouped, slides = _in_groups(x, w, groups), slides_of(x, w.shape[2:], stride, padding, padding_after, dilation)
    grouped = permute(grouped, [0, 2, 1, *range(3, grouped.rank)])
    pair = _Pair(slides, groups, tuple(map(Slide.extent, slides, spatial(x))), spatial(x), fpmath)
    return _stated(
        pair.backward(x, grouped),
        (x, grouped),
        lambda dy, x, w: (pair.of_gradients.forward(dy, w), pair.of_gradients.weights(dy, x)),
        fpmath,
    )


def _in_groups(x: Node, w: Node, groups: int) -> Node:
    """`[groups, O / groups, C / groups, k...]`"""
    if x.rank != w.rank or x.rank < 3:
        raise Error(
            f"x[N, C, ...] and w[O, C / groups, k...] need 3 to 5 dims, not {list(x.shape)} and {list(w.shape)}"
        )
    channels, (outputs, inputs, *kernel) = int(x.shape[1]), map(int, w.shape)
    if groups < 1 or outputs % groups or inputs * groups != channels:
        raise Error(f"{channels} channels in {groups} group(s) do not fit weights {list(w.shape)}")
    return reshape(w, (groups, outputs // groups, inputs, *kernel))


def _stated(y: Node, factors: tuple[Node, Node], rule: Callable[..., tuple[Node, Node]], fpmath: FpMath) -> Node:
    """The gradient of a product of windows would be as large as all of the windows."""

    def in_dtype(dy: Node, _: Node, x: Node, w: Node) -> tuple[Node, ...]:
        return rule(cast(dy, operand_dtype(x.dtype, w.dtype, fpmath)), x, w)

    return Custom(y.dtype, y.shape, (y, *factors), in_dtype) if y.dtype.is_float else y


@dataclass(frozen=True)
class _Pair:
    """The three products between a convolution's input `x`, its result `y`, and its weights `w` in groups."""

    slides: Sequence[Slide]
    groups: int
    extents: Shape
    places: Shape
    fpmath: FpMath
    is_gradient: bool = False

    @property
    def of_gradients(self) -> _Pair:
        return replace(self, is_gradient=True)

    def forward(self, x: Node, w: Node) -> Node:
        taps = range(3, w.rank)
        y = self._contract(self._patches(x), permute(w, [0, *taps, 2, 1]), 1)
        batch, _, *here = own_index((x.shape[0], 1, *self.places))
        return self._ungrouped(y, self.places, (batch, *here))

    def backward(self, y: Node, w: Node) -> Node:
        """Positions that lie a stride apart are reached by the same taps, so each such phase is a product."""
        dims, (_, outputs, inputs) = len(self.slides), w.shape[:3]
        phases = [_Phases(slide, extent) for slide, extent in zip(self.slides, self.extents, strict=True)]
        stack, taps = (self.groups, *(x.count for x in phases)), tuple(x.taps for x in phases)

        shape = (*stack, y.shape[0], *(x.length for x in phases), *taps, outputs)
        group, *rest, output = own_index(shape)
        own, (batch, *rows), steps = rest[:dims], rest[dims : 2 * dims + 1], rest[2 * dims + 1 :]
        index = (batch, group * outputs + output, *map(_Phases.place, phases, own, rows, steps))
        guards = (guard for found in map(_Phases.guards, phases, own, steps) for guard in found)
        left = view(y, shape, lambda _: index, guards=guards)

        def weight(i: Shape) -> Shape:
            return i[0], i[-2], i[-1], *map(_Phases.tap, phases, i[1:], i[1 + dims :])

        x = self._contract(left, view(w, (*stack, *taps, outputs, inputs), weight), len(stack))
        batch_index, _, *here = own_index((y.shape[0], 1, *self.extents))
        in_phases, in_rows, misses = zip(*map(_Phases.locate, phases, here), strict=True)
        return self._ungrouped(x, self.extents, (*in_phases, batch_index, *in_rows), misses)

    def weights(self, x: Node, y: Node) -> Node:
        patches, dims = self._patches(x), len(self.slides)
        y = _channels_last(y, self.groups)
        rows, taps = y.shape[1:-1], patches.shape[2 + dims :]
        if self._is_depthwise(taps[-1], y.shape[-1]):
            terms = patches * reshape(y, (self.groups, *rows, *[1] * dims, y.shape[-1]))
            w = reduce("add", terms, range(1, 2 + dims))
        else:
            left = transposed(reshape(patches, (self.groups, product(rows), product(taps))))
            right = reshape(y, (self.groups, product(rows), y.shape[-1]))
            w = stacked_product(left, right, self.fpmath, self.is_gradient)
        w = reshape(w, (self.groups, *taps, y.shape[-1]))
        return permute(w, [0, dims + 2, dims + 1, *range(1, dims + 1)])

    def _patches(self, x: Node) -> Node:
        """`[groups, N, places..., taps..., channels]`"""
        return _channels_last(neighbourhoods(x, self.slides, self.places), self.groups)

    def _is_depthwise(self, *widths: Size) -> bool:
        """Tensor cores are of no use to a group with one channel."""
        return self.groups > 1 and 1 in widths

    def _contract(self, left: Node, right: Node, stacked: int) -> Node:
        """`[stack..., rows..., depth...]` with `[stack..., depth..., columns]`"""
        stack, depth, columns = right.shape[:stacked], right.shape[stacked:-1], right.shape[-1]
        rows = left.shape[stacked : -len(depth)]
        if self._is_depthwise(depth[-1]):
            right = permute(right, [*range(stacked), right.rank - 1, *range(stacked, right.rank - 1)])
            right = reshape(right, (*stack, *[1] * len(rows), columns, *depth))
            return over_windows("add", reshape(left, (*stack, *rows, 1, *depth)) * right, len(depth))
        left, right = (
            reshape(left, (*stack, product(rows), product(depth))),
            reshape(right, (*stack, product(depth), columns)),
        )
        return reshape(stacked_product(left, right, self.fpmath, self.is_gradient), (*stack, *rows, columns))

    def _ungrouped(self, x: Node, sizes: Shape, middle: Shape, guards: Sequence[Size] = ()) -> Node:
        """From `[groups, middle..., channels]` to `[N, C, sizes...]`."""
        width, batch = x.shape[-1], x.shape[-2 - len(sizes)]
        shape = (batch, self.groups * width, *sizes)
        return view(x, shape, lambda i: (i[1] // width, *middle, i[1] % width), guards=guards)


def _channels_last(x: Node, groups: int) -> Node:
    """From `[N, C, ...]` to `[groups, N, ..., C / groups]`."""
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return permute(grouped, [1, 0, *range(3, grouped.rank), 2])


@dataclass(frozen=True)
class _Phases:
    """The positions along one dim, as `row * stride + phase`. With one tap, only one phase is reached at all."""

    slide: Slide
    extent: Size

    @property
    def count(self) -> int:
        return 1 if self.slide.kernel == 1 else self.slide.stride

    @property
    def length(self) -> Size:
        return ceildiv(self.extent, self.slide.stride)

    @property
    def taps(self) -> int:
        """The most that reach a position."""
        return math.ceil(self.slide.kernel / self.slide.period)

    def locate(self, position: Size) -> tuple[Size, Size, Size]:
        """Its phase, its row, and what is negative if it is in no phase."""
        row, rest = position // self.slide.stride, position % self.slide.stride
        return (rest, row, 0) if self.count > 1 else (0, row, -((position + self.slide.before) % self.slide.stride))

    def tap(self, phase: Size, step: Size) -> Size:
        slide, common = self.slide, self.slide.stride // self.slide.period
        inverse = pow(slide.dilation // common, -1, slide.period)
        return self._shifted(phase) // common * inverse % slide.period + step * slide.period

    def place(self, phase: Size, row: Size, step: Size) -> Size:
        return row + (self._shifted(phase) - self.tap(phase, step) * self.slide.dilation) // self.slide.stride

    def guards(self, phase: Size, step: Size) -> tuple[Size, Size]:
        common = self.slide.stride // self.slide.period
        return self.slide.kernel - 1 - self.tap(phase, step), -(self._shifted(phase) % common)

    def _shifted(self, phase: Size) -> Size:
        """Where the phase's first position is, counted from the start of the padding."""
        return self.slide.before + (phase if self.count > 1 else -self.slide.before % self.slide.stride)
