"""`F.interpolate`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

import dnnc.ops as ops
from dnnc.errors import Error
from dnnc.frontends.aten.lookups import take
from dnnc.frontends.aten.table import Tensor, whole_rule_for


def _names(stem: str) -> list[str]:
    return [f"{stem}{dims}d" for dims in (1, 2, 3)]


def _steps(x: Tensor, to: Tensor, factors: Sequence[Any]) -> list[float]:
    """The distance in `x` between the results along each dim. The factors are one list, or an argument each."""
    factors = factors[0] if factors and isinstance(factors[0], list | tuple) else factors
    dims = itertools.zip_longest(x.shape[2:], to.shape[2:], factors)
    return [1 / factor if factor else extent / places for extent, places, factor in dims]


def _nearest(offset: float, x: Tensor, size: Any, *factors: Any, to: Tensor) -> Any:
    """PyTorch finds the indices in f32. Along a dim where they are not `resample`'s, they are gathered."""
    for dim, step in enumerate(map(np.float32, _steps(x, to, factors)), 2):
        extent, places = x.shape[dim], np.arange(to.shape[dim])
        theirs = np.minimum(np.floor((places + offset).astype(np.float32) * step), extent - 1)
        if (theirs != (2 * places + 1) * extent // (2 * len(places))).any():
            position = ops.add(ops.iota([len(places)], 0), offset, dtype=torch.float)
            index = ops.min(ops.floor(ops.mul(position, float(step))), extent - 1, dtype=torch.int)
            x = take(x, dim, index)
    return ops.resample(x, to.shape[2:], "nearest")


whole_rule_for(*_names("upsample_nearest"))(partial(_nearest, 0))
whole_rule_for(*_names("_upsample_nearest_exact"))(partial(_nearest, 0.5))


@whole_rule_for("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
def _linear(x: Tensor, size: Any, align_corners: bool, *factors: Any, to: Tensor) -> Any:
    if align_corners or not to.is_floating_point():
        raise Error("dnnc.jit takes linear interpolation only of floats, and without align_corners")
    if not all(map(math.isclose, _steps(x, to, factors), _steps(x, to, []))):
        raise Error("dnnc.jit takes a scale_factor only if it gives whole sizes; set recompute_scale_factor=True")
    return ops.resample(x, to.shape[2:], "linear")
