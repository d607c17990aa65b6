"""`GridSample`"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator

from dnnc.frontends.onnx.rules.moves import part
from dnnc.frontends.onnx.rules.resize import REACH, share
from dnnc.frontends.onnx.rules.table import choice, rule_for
from dnnc.frontends.onnx.values import Value
from dnnc.ir.dtypes import S32
from dnnc.ir.expr import Size, product


def _reflected(place: Value, extent: Size, align_corners: int) -> Value:
    """At the centres of the outermost elements, or at their edges."""
    margin, span = (0.0, extent - 1) if align_corners else (0.5, extent)
    turns = (place + margin) / (2 * span)
    return place * 0 if span == 0 else abs(place + margin - turns.op("round") * (2 * span)) - margin


def _neighbours(
    place: Value, extent: Size, reach: int, padding: str, align_corners: int
) -> Iterator[tuple[Value, Value]]:
    """The index and the weight of each, along one dim."""

    def inside(x: Value) -> Value:
        return (_reflected(x, extent, align_corners) if padding == "reflection" else x).clamp(0, extent - 1)

    place = (place + 1) * (extent - 1) * 0.5 if align_corners else ((place + 1) * extent - 1) * 0.5
    place = inside(place) if padding != "zeros" and reach < 2 else place
    for at in [place.op("floor") + step for step in range(1 - reach, 1 + reach)] or [place.op("round")]:
        weight, index = share(at - place, reach, -0.75) if reach else at * 0 + 1, inside(at)
        yield index.to(S32), index.equals(at).select(weight, 0) if padding == "zeros" else weight


@rule_for("GridSample")
def _grid_sample(
    x: Value, grid: Value, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    choice("padding_mode", padding_mode, dict.fromkeys(["zeros", "border", "reflection"]))
    (batch, channels, *image), places, reach = x.shape, grid.shape[1:-1], choice("mode", mode, REACH)
    points = grid.with_extent(0, batch).reshape(batch, 1, product(places), len(image))
    flat, terms = x.reshape(batch, channels, product(image)), list[Value]()
    # A point's first coordinate is along the last dim.
    dims = [
        list(_neighbours(part(points, 3, len(image) - 1 - dim), extent, reach, padding_mode, align_corners))
        for dim, extent in enumerate(image)
    ]
    for corner in itertools.product(*dims):
        indices, weights = zip(*corner, strict=True)
        index = functools.reduce(operator.add, (i * product(image[dim + 1 :]) for dim, i in enumerate(indices)))
        terms.append(flat.op("gather", index, axis=2) * functools.reduce(operator.mul, weights))
    return functools.reduce(operator.add, terms).reshape(batch, channels, *places)
