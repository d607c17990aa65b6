"""Ops that read an image between its elements, at places that are data."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dnnc.errors import Error
from dnnc.frontends.onnx.rules.moves import biased, counting, expanded, moved, part, per_channel
from dnnc.frontends.onnx.rules.products import matmul
from dnnc.frontends.onnx.rules.reductions import reduced
from dnnc.frontends.onnx.rules.resize import REACH, share
from dnnc.frontends.onnx.rules.table import choice, rule_for
from dnnc.frontends.onnx.rules.windows import Geometry
from dnnc.frontends.onnx.values import Operand, Value, pointwise
from dnnc.ir.dtypes import S32
from dnnc.ir.expr import Shape, Size, product


@dataclass(frozen=True)
class _Sampler:
    image: Shape
    padding: str
    reach: int = 1
    align_corners: bool = False

    def terms(self, x: Value, places: Sequence[Value], start: Operand = 0) -> Iterator[Value]:
        """Each neighbour times its weight. `x` is `[N, C, elements]`, and the places `[N, 1, points]` for each dim."""
        for corner in itertools.product(*map(self._neighbours, places, self.image)):
            indices, weights = zip(*corner, strict=True)
            offsets = (index * product(self.image[dim + 1 :]) for dim, index in enumerate(indices))
            read = x.op("gather", functools.reduce(operator.add, offsets) + start, axis=2)
            yield read * functools.reduce(operator.mul, weights)

    def read(self, x: Value, places: Sequence[Value], start: Operand = 0) -> Value:
        return pointwise("sum", *self.terms(x, places, start))

    def _neighbours(self, place: Value, extent: Size) -> Iterator[tuple[Value, Value]]:
        """The index and the weight of each, along one dim."""
        place = self._inside(place, extent) if self.padding != "zeros" and self.reach < 2 else place
        for at in [place.op("floor") + step for step in range(1 - self.reach, 1 + self.reach)] or [place.op("round")]:
            weight = share(at - place, self.reach, -0.75) if self.reach else at * 0 + 1
            index = self._inside(at, extent)
            yield index.to(S32), index.equals(at).select(weight, 0) if self.padding == "zeros" else weight

    def _inside(self, place: Value, extent: Size) -> Value:
        """A reflection is at the centres of the outermost elements, or at their edges."""
        margin, period = (0.0, 2 * extent - 2) if self.align_corners else (0.5, 2 * extent)
        if self.padding == "reflection" and period != 0:
            place = abs(place + margin - ((place + margin) / period).op("round") * period) - margin
        return place.clamp(0, extent - 1)


@rule_for("GridSample")
def _grid_sample(
    x: Value, grid: Value, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    """A point's first coordinate is along the last dim."""
    choice("padding_mode", padding_mode, dict.fromkeys(["zeros", "border", "reflection"]))
    (batch, channels), image, shape = x.shape[:2], x.shape[2:], grid.shape[1:-1]
    points = grid.with_extent(0, batch).reshape(batch, 1, product(shape), len(image))
    shares = ((part(points, 3, len(image) - 1 - dim) + 1) * 0.5 for dim in range(len(image)))
    places = [at * (n - 1) if align_corners else at * n - 0.5 for at, n in zip(shares, image, strict=True)]
    sampler = _Sampler(image, padding_mode, choice("mode", mode, REACH), bool(align_corners))
    return sampler.read(x.reshape(batch, channels, product(image)), places).reshape(batch, channels, *shape)


@rule_for("DeformConv")
def _deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    geometry: Geometry,
    group: int = 1,
    offset_group: int = 1,
) -> Value:
    (batch, channels), image, kernel, shape = x.shape[:2], x.shape[2:], w.shape[2:], offset.shape[2:]
    dims, planes, points = len(image), batch * offset_group, product(kernel) * product(shape)
    offsets, places = offset.with_extent(0, batch).reshape(planes, *kernel, dims, *shape), []
    for dim, slide in enumerate(geometry.stated(kernel)):
        place, tap = (
            counting(x.builder, shape[dim], dims - 1 - dim),
            counting(x.builder, kernel[dim], 2 * dims - 1 - dim),
        )
        usual = place * slide.stride + tap * slide.dilation - slide.before
        places.append((part(offsets, 1 + dims, dim) + usual).reshape(planes, 1, points))
    taps = _Sampler(image, "zeros").read(x.reshape(planes, channels // offset_group, product(image)), places)
    taps = taps * mask.reshape(planes, 1, points) if mask else taps
    depth = product(w.shape[1:])
    y = matmul(
        w.reshape(group, w.shape[0] // group, depth), taps.to(x.dtype).reshape(batch, group, depth, product(shape))
    )
    return biased(y.reshape(batch, w.shape[0], *shape), bias)


@rule_for("RoiAlign")
def _roi_align(
    x: Value,
    boxes: Value,
    images: Value,
    *,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    if sampling_ratio < 1:
        raise Error("dnnc needs a sampling_ratio, since without one each box has its own number of samples")
    modes = {"half_pixel": opset >= 16, "output_half_pixel": False}
    is_shifted, count = choice("coordinate_transformation_mode", coordinate_transformation_mode, modes), boxes.shape[0]
    shape, places = (count, output_height, output_width, sampling_ratio, sampling_ratio), []

    def flat(y: Value) -> Value:
        return expanded(y, shape).reshape(1, 1, product(shape))

    for dim, bins in enumerate((output_height, output_width)):
        low, high = (per_channel(part(boxes, 1, at - dim), 5, 0) * spatial_scale for at in (1, 3))
        steps = (
            counting(x.builder, bins, 3 - dim) + (counting(x.builder, sampling_ratio, 1 - dim) + 0.5) / sampling_ratio
        )
        size = high - low if is_shifted else pointwise("max", high - low, 1)
        places.append(flat(low - 0.5 * is_shifted + steps * size / bins))
    sampler, start = _Sampler(x.shape[2:], "border"), flat(per_channel(images, 5, 0)) * product(x.shape[2:])
    terms = list(sampler.terms(moved(x, 0, 1).reshape(1, x.shape[1], x.shape[0] * product(x.shape[2:])), places, start))
    kind = choice("mode", mode, {"avg": "mean", "max": "max"})
    y = functools.reduce(functools.partial(pointwise, "add" if kind == "mean" else "max"), terms)
    for place, extent in zip(places, x.shape[2:], strict=True):
        y = place.clamp(-1, extent).equals(place).select(y, 0)
    return moved(reduced(y.reshape(x.shape[1], *shape), kind, [4, 5], keep=False), 0, 1)
