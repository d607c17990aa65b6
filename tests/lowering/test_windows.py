"""Patches and taps: each form against float64 and PyTorch, with odd sizes and gradients."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, assert_matches, assert_same, randn, tensor

from dnnc import ops

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def pooling(kind, kernel, stride, padding):
    def ours(x):
        return ops.pool(x, kind=kind, kernel=[kernel] * 2, stride=[stride], padding=[padding])

    if kind == "max":
        return ours, lambda x: F.max_pool2d(x, kernel, stride, padding)
    return ours, lambda x: F.avg_pool2d(x, kernel, stride, padding, count_include_pad=kind == "avg_include_padding")


def resampling(kind, *size):
    mode = {"nearest": "nearest-exact", "linear": "bilinear"}[kind]
    return lambda x: ops.resample(x, size=size, kind=kind), lambda x: F.interpolate(x, size, mode=mode)


def depthwise(stride, padding, dilation=1):
    return (
        lambda x, w: ops.conv(x, w, stride=[stride], padding=[padding], dilation=[dilation], groups=x.shape[1]),
        lambda x, w: getattr(F, f"conv{x.dim() - 2}d")(x, w, None, stride, padding, dilation, x.shape[1]),
    )


CASES = {
    "max 3/2": (pooling("max", 3, 2, 1), [2, 8, 13, 16]),
    "max 2/2": (pooling("max", 2, 2, 0), [2, 3, 9, 11]),
    "avg 3/1": (pooling("avg_exclude_padding", 3, 1, 1), [2, 4, 7, 9]),
    "avg 5/3": (pooling("avg_include_padding", 5, 3, 2), [2, 4, 11, 12]),
    "nearest x2": (resampling("nearest", 10, 16), [2, 4, 5, 8]),
    "linear x2": (resampling("linear", 14, 8), [2, 4, 7, 4]),
    "linear uneven": (resampling("linear", 13, 5), [2, 4, 6, 9]),
    "depthwise 3/1": (depthwise(1, 1), [3, 12, 13, 8], [12, 1, 3, 3]),
    "depthwise 3/2": (depthwise(2, 1), [2, 4, 15, 16], [4, 1, 3, 3]),
    "depthwise 5/2": (depthwise(2, 2), [2, 6, 9, 13], [6, 1, 5, 5]),
    "depthwise 7/1": (depthwise(1, 3), [2, 4, 5, 8], [4, 1, 7, 7]),
    "dilated, two for each channel": (depthwise(1, 2, 2), [2, 4, 7, 6], [8, 1, 3, 2]),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("draw", range(3))
def test_matches_pytorch(name, layout, draw, choose):
    choose(lambda legal: random.Random(draw).choice(legal[: None if draw else 1]))
    functions, shape, *weights = CASES[name]
    x = randn(*shape).contiguous(memory_format=LAYOUTS[layout])
    assert_matches(*functions, x, *(randn(*w) for w in weights), atol=2e-5)
