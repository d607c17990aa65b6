"""`Resize`: `resample` where that gives the same, and else a gather of each result's neighbours."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dnnc.frontends.onnx.constants import Constant, floats, integers, sizes
from dnnc.frontends.onnx.rules.moves import counting, take
from dnnc.frontends.onnx.rules.reductions import reduced
from dnnc.frontends.onnx.rules.table import choice, rule_for
from dnnc.frontends.onnx.values import Value, wide
from dnnc.ir.dtypes import S32
from dnnc.ir.expr import Size, exact_quotient

REACH = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2, "bicubic": 2}
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    **{"floor": lambda x: x.op("floor"), "round_prefer_ceil": lambda x: (x + 0.5).op("floor")},
    **{"ceil": lambda x: x.op("ceil"), "round_prefer_floor": lambda x: (x - 0.5).op("ceil")},
}


def share(distance: Value, reach: int, a: float) -> Value:
    """The weight of an element at that distance."""
    d = abs(distance)
    if reach == 1:
        return (1 - d).op("relu")
    return (d < 1).select(((a + 2) * d - (a + 3)) * d * d + 1, (d < 2).select((((d - 5) * d + 8) * d - 4) * a, 0))


@dataclass(frozen=True)
class _Dim:
    axis: int
    inputs: Size
    outputs: Size
    scale: float | None
    """Where it is not `outputs / inputs`."""
    crop: tuple[float, float]

    @property
    def is_whole_multiple(self) -> bool:
        return self.scale is None and isinstance(exact_quotient(self.outputs, self.inputs), int)

    def sources(self, place: Value, mode: str) -> Value:
        """Where each result lies in the input."""
        start, end = self.crop
        inputs, outputs = (place.builder.full(n, place.dtype) for n in (self.inputs, self.outputs))
        last, width = inputs - 1, outputs if self.scale is None else inputs * self.scale
        is_single = width.equals(1)

        def unscaled(x: Value) -> Value:
            return x * inputs / outputs if self.scale is None else x / self.scale

        centres, corners = unscaled(place + 0.5) - 0.5, place * last / (width - 1)
        modes = {
            **{"asymmetric": unscaled(place), "half_pixel": centres, "tf_half_pixel_for_nn": unscaled(place + 0.5)},
            **{"pytorch_half_pixel": is_single.select(0, centres), "align_corners": is_single.select(0, corners)},
            "half_pixel_symmetric": centres + (1 - outputs / width) * inputs * 0.5,
            "tf_crop_and_resize": is_single.select(last * 0.5, corners) * (end - start) + last * start,
        }
        return choice("coordinate_transformation_mode", mode, modes)


def _scaled(extent: Size, scale: float) -> Size:
    if isinstance(extent, int):
        return int(np.float32(extent) * np.float32(scale))
    numerator, denominator = scale.as_integer_ratio()
    return extent * numerator // denominator if denominator <= 1024 else _scaled(int(extent), scale)


def _dims(
    x: Value, axes: Sequence[int], roi: Value | None, scales: Constant | None, shape: Value | None, policy: str
) -> list[_Dim]:
    """Those that change."""
    extents = [x.shape[axis] for axis in axes]
    factors: Sequence[float | None] = [None] * len(axes)
    if shape is None:
        factors = given = floats(scales or ())
        outputs = [_scaled(n, factor) for n, factor in zip(extents, given, strict=True)]
    elif pick := choice("keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max}):
        factor = pick(m / int(n) for m, n in zip(integers(shape), extents, strict=True))
        factors, outputs = [factor] * len(axes), [int(factor * int(n) + 0.5) for n in extents]
    else:
        outputs = sizes(shape)
    bounds = floats(roi) if roi else [0.0] * len(axes) + [1.0] * len(axes)
    crops = zip(bounds[: len(axes)], bounds[len(axes) :], strict=True)
    dims = []
    for axis, n, m, scale, crop in zip(axes, extents, outputs, factors, crops, strict=True):
        is_plain = scale is None or n * scale.as_integer_ratio()[0] == m * scale.as_integer_ratio()[1]
        dims.append(_Dim(axis, n, m, None if is_plain else scale, crop))
    return [dim for dim in dims if (dim.outputs, dim.scale, dim.crop) != (dim.inputs, None, (0, 1))]


@rule_for("Resize")
def _resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    shape: Value | None = None,
    *,
    opset: int,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if opset < 11:  # its second input was the scales
        return _upsample(x, roi or (), mode)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    shape = shape if shape and 0 not in shape.shape else None
    axes = list(map(x.axis, axes or range(x.rank)))
    dims = _dims(x, axes, roi if crops else None, scales, shape, keep_aspect_ratio_policy)
    settings = nearest_mode, cubic_coeff_a, bool(antialias), bool(exclude_outside), extrapolation_value
    return _Filter(choice("mode", mode, REACH), coordinate_transformation_mode, *settings).apply(x, dims)


@rule_for("Upsample")
def _upsample(x: Value, scales: Constant, mode: str = "nearest") -> Value:
    for dim in _dims(x, range(x.rank), None, scales, None, "stretch"):
        x = _Filter(choice("mode", mode, REACH), "asymmetric", "ceil" if _shrinks(dim) else "floor").apply(x, [dim])
    return x


def _shrinks(dim: _Dim) -> bool:
    return not dim.is_whole_multiple and (dim.scale or int(dim.outputs) / int(dim.inputs)) < 1


@dataclass(frozen=True)
class _Filter:
    reach: int
    coordinates: str
    rounding: str
    a: float = -0.75
    antialias: bool = False
    excludes_outside: bool = False
    outside: float = 0.0

    def apply(self, x: Value, dims: Sequence[_Dim]) -> Value:
        if dims and 3 <= x.rank <= 5 and all(map(self._is_resampling, dims)):
            shape = tuple(next((d.outputs for d in dims if d.axis == axis), n) for axis, n in enumerate(x.shape))
            return x.op("resample", size=shape[2:], kind="linear" if self.reach else "nearest", expect=shape)
        beyond = []
        for dim in dims:
            trailing = x.rank - 1 - dim.axis
            source = dim.sources(counting(x.builder, dim.outputs, trailing).to(wide(x, 1.0)), self.coordinates)
            x = self._blended(x, dim, source) if self.reach else self._nearest(x, dim, source)
            beyond += [source < 0, source > dim.inputs - 1]
        for is_outside in beyond if self.coordinates == "tf_crop_and_resize" else ():
            x = is_outside.select(self.outside, x)
        return x

    def _is_resampling(self, dim: _Dim) -> bool:
        is_centred = self.coordinates == "half_pixel" or (
            self.coordinates == "pytorch_half_pixel" and (dim.is_whole_multiple or dim.outputs in range(2, 1 << 30))
        )
        if dim.axis < 2 or dim.scale is not None:
            return False
        if self.reach:
            return self.reach == 1 and is_centred and not self.antialias
        is_floor = (self.coordinates, self.rounding) == ("asymmetric", "floor")
        return dim.is_whole_multiple and (is_floor or (is_centred and self.rounding.startswith("round")))

    def _nearest(self, x: Value, dim: _Dim, source: Value) -> Value:
        index = choice("nearest_mode", self.rounding, _ROUNDINGS)(source).clamp(0, dim.inputs - 1)
        return take(x, dim.axis, index.to(S32).reshape(dim.outputs))

    def _blended(self, x: Value, dim: _Dim, source: Value) -> Value:
        narrowing = min(dim.scale or int(dim.outputs) / int(dim.inputs), 1.0) if self.antialias else 1.0
        reach, trailing = math.ceil(self.reach / narrowing), source.rank - 1
        source = source.reshape(dim.outputs, 1, *[1] * trailing)
        places = source.op("floor") + (counting(x.builder, 2 * reach, trailing) - (reach - 1))
        held = places.clamp(0, dim.inputs - 1)
        shares = share((places - source) * narrowing, self.reach, self.a)
        shares = held.equals(places).select(shares, 0) if self.excludes_outside else shares
        shares = shares / reduced(shares, "sum", [1]) if self.excludes_outside or self.antialias else shares
        neighbours = take(x, dim.axis, held.to(S32).reshape(dim.outputs, 2 * reach))
        return reduced(neighbours * shares, "sum", [dim.axis + 1], keep=False)
