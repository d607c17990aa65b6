"""Convolutions and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dnnc.frontends.onnx.constants import integers
from dnnc.frontends.onnx.rules.moves import biased, counting, positions, take
from dnnc.frontends.onnx.rules.reductions import reduced
from dnnc.frontends.onnx.rules.table import Attributes, choice, rule_for
from dnnc.frontends.onnx.values import Value, wide
from dnnc.ir.expr import Shape, Size, product
from dnnc.primitives.geometry import Slide

_EXTRA_FIRST = {"NOTSET": True, "VALID": True, "SAME_UPPER": False, "SAME_LOWER": True}
"""Whether the odd element of a padding that is worked out goes before the input."""


@dataclass(frozen=True)
class Geometry(Attributes):
    """The attributes that all of these ops have."""

    kernel_shape: Sequence[int] = ()
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    auto_pad: str = "NOTSET"

    def stated(self, kernel: Sequence[Size] = ()) -> list[Slide]:
        """With only the padding that `pads` gives."""
        dims = len(taps := list(map(int, kernel or self.kernel_shape)))
        pads = self.pads if self.pads and self.auto_pad == "NOTSET" else [0] * 2 * dims
        settings = taps, self.strides or [1] * dims, pads[:dims], pads[dims:], self.dilations or [1] * dims
        return [Slide(*entries) for entries in zip(*settings, strict=True)]

    def padded(self, slide: Slide, total: int) -> Slide:
        before = (total + choice("auto_pad", self.auto_pad, _EXTRA_FIRST)) // 2
        return replace(slide, before=before, after=total - before)

    def slides(self, x: Value, kernel: Sequence[Size] = ()) -> list[Slide]:
        if self.auto_pad in ("NOTSET", "VALID"):
            return self.stated(kernel)
        pairs = zip(self.stated(kernel), x.shape[2:], strict=True)
        return [self.padded(s, s.overhang and max(s.overhang - int((n - 1) % s.stride), 0)) for s, n in pairs]


def _places(x: Value, slides: Sequence[Slide]) -> Shape:
    """Unlike `Slide.places`, it leaves it to the call whether the windows fit."""
    return tuple((n - s.overhang - 1) // s.stride + 1 for s, n in zip(slides, x.shape[2:], strict=True))


def _slid(op: str, x: Value, slides: Sequence[Slide], *operands: Value, **named: Any) -> Value:
    stride, before, after, dilation = (
        [getattr(s, key) for s in slides] for key in ("stride", "before", "after", "dilation")
    )
    geometry = {"stride": (stride, 1), "padding": (before, 0), "dilation": (dilation, 1)}
    given = {key: entries for key, (entries, usual) in geometry.items() if set(entries) != {usual}}
    return x.op(op, *operands, **given, padding_after=None if after == before else after, **named)


def convolve(x: Value, w: Value, geometry: Geometry, group: int) -> Value:
    """In a wide type."""
    x, slides = x.with_extent(1, w.shape[1] * group), geometry.slides(x, w.shape[2:])
    shape = (x.shape[0], w.shape[0], *_places(x, slides))
    return _slid("conv", x, slides, w, groups=group if group != 1 else None, dtype=wide(x), expect=shape)


@rule_for("Conv")
def _conv(x: Value, w: Value, bias: Value | None = None, *, geometry: Geometry, group: int = 1) -> Value:
    return biased(convolve(x, w, geometry, group), bias)


def _deconvolve(x: Value, w: Value, slides: Sequence[Slide], group: int) -> Value:
    channels, each, *kernel = w.shape
    w = w.reshape(group, channels // group, each, *kernel).transpose(0, 2, 1, *range(3, w.rank + 1))
    w, x = w.reshape(group * each, channels // group, *kernel), x.with_extent(1, channels)
    extents = ((n - 1) * s.stride + s.overhang + 1 for s, n in zip(slides, x.shape[2:], strict=True))
    return _slid("deconv", x, slides, w, groups=group, dtype=wide(x), expect=(x.shape[0], w.shape[0], *extents))


@rule_for("ConvTranspose")
def _conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    geometry: Geometry,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Value:
    slides = geometry.stated(w.shape[2:])
    for dim, (slide, extra) in enumerate(zip(slides, output_padding or [0] * len(slides), strict=True)):
        if output_shape or geometry.auto_pad.startswith("SAME"):
            stretched = x.shape[2 + dim] * slide.stride
            wanted = output_shape[dim - len(slides)] if output_shape else stretched
            total = int(stretched - wanted) - slide.stride + extra + (slide.kernel - 1) * slide.dilation + 1
            slide = geometry.padded(slide, total) if total > 0 else replace(slide, before=0, after=total)
        slides[dim] = replace(slide, after=slide.after - extra)
    return biased(_deconvolve(x, w, slides, group), bias)


@rule_for("Col2Im")
def _col2im(x: Value, image_shape: Value, block_shape: Value, geometry: Geometry) -> Value:
    """A transposed convolution, in which each tap of each channel has an input of its own."""
    image, kernel = integers(image_shape), integers(block_shape)
    slides, taps = geometry.stated(kernel), math.prod(kernel)
    places, channels = list(map(Slide.places, slides, image)), int(x.shape[1]) // taps
    slides = [replace(s, after=s.after + int(s.extent(m)) - n) for s, m, n in zip(slides, places, image, strict=True)]
    w = counting(x.builder, taps, 1).equals(counting(x.builder, taps)).op("broadcast", shape=(channels, taps, taps))
    w = w.reshape(channels * taps, 1, *kernel).to(x.dtype)
    return _deconvolve(x.reshape(*x.shape[:2], *places), w, slides, channels)


def _rounded_up(slides: Sequence[Slide], ceil_mode: int) -> list[Slide]:
    """Padded further, for each window that starts before the input's end, at any size."""
    furthest = (min(s.after + s.stride - 1, (s.kernel - 1) * s.dilation) for s in slides)
    return [
        replace(s, after=max(s.after, after)) if ceil_mode else s for s, after in zip(slides, furthest, strict=True)
    ]


def _pool(x: Value, kind: str, slides: Sequence[Slide]) -> Value:
    shape = (*x.shape[:2], *_places(x, slides))
    return _slid("pool", x, slides, kind=kind, kernel=[s.kernel for s in slides], expect=shape)


@rule_for("MaxPool")
def _max_pool(x: Value, geometry: Geometry, outputs: int, ceil_mode: int = 0, storage_order: int = 0) -> list[Value]:
    slides = _rounded_up(geometry.slides(x), ceil_mode)
    y = _pool(x, "max", slides)
    return [y, _winners(x, y, slides, bool(storage_order))] if outputs > 1 else [y]


def _winners(x: Value, y: Value, slides: Sequence[Slide], column_major: bool) -> Value:
    """The flat position in `x` of each window's first maximum."""
    image, dims = x.shape[2:], len(slides)
    position = counting(x.builder, product(image)).reshape(1, 1, *image) + 1  # the padding reads as 0
    for dim, slide in reversed(list(enumerate(slides, 2))):
        starts = counting(x.builder, y.shape[dim], 1) * slide.stride - slide.before
        index = starts + counting(x.builder, slide.kernel) * slide.dilation
        x, position = take(x, dim, index), take(position, dim, index)
    greatest = y.reshape(*y.shape[:2], *(n for places in y.shape[2:] for n in (places, 1)))
    candidates = (x.equals(greatest) & (position > 0)).select(position - 1, product(image) - 1)
    found = reduced(candidates, "min", range(3, 3 + 2 * dims, 2), keep=False)
    if column_major:
        order = counting(x.builder, product(image)).reshape(*image[::-1]).transpose(*reversed(range(dims)))
        found = take(order.reshape(product(image)), 0, found)
    return (positions(y, 0) * y.shape[1] + positions(y, 1)) * product(image) + found


@rule_for("AveragePool")
def _average_pool(x: Value, geometry: Geometry, ceil_mode: int = 0, count_include_pad: int = 0) -> Value:
    stated = geometry.slides(x)
    slides = _rounded_up(stated, ceil_mode)
    if slides == stated and (count_include_pad or not any(s.before or s.after for s in slides)):
        return _pool(x, "avg_include_padding", slides)
    if count_include_pad:  # what lies past the padding does not count
        x = x.op("pad", before=[0, 0, *(s.before for s in stated)], after=[0, 0, *(s.after for s in stated)])
        slides = [replace(s, before=0, after=s.after - own.after) for s, own in zip(slides, stated, strict=True)]
    return _pool(x, "avg_exclude_padding", slides)


@rule_for("LpPool")
def _lp_pool(x: Value, geometry: Geometry, ceil_mode: int = 0, p: int = 2) -> Value:
    slides = _rounded_up(geometry.slides(x), ceil_mode)
    mean = _pool(abs(x).op("pow", beta=p), "avg_include_padding", slides)
    return (mean * math.prod(s.kernel for s in slides)).op("pow", beta=1 / p)
