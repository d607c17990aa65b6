from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, assert_matches, assert_same, check, compiled, randn, tensor

import dnnc
from dnnc import ops

KINDS = pytest.mark.parametrize("kind", ["max", "avg_include_padding", "avg_exclude_padding"])


@KINDS
@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "widths", "dilation"),
    [
        ((2, 3, 11), [3], [2], [2, 1], [2]),
        ((2, 3, 7, 8), [3, 2], [2, 3], [1, -1, 0, 2], [1, 1]),
        ((2, 5, 4, 3), [4, 3], [1, 1], [0, 0, 0, 0], [1, 1]),
        ((1, 2, 3, 4, 5), [2, 1, 3], [1, 2, 2], [1, 1, -1, 0, 0, 1], [1, 1, 1]),
        ((1, 1, 300), [270], [9], [0, 0], [1]),
        ((0, 2, 4), [2], [2], [0, 0], [1]),
    ],
)
def test_against_pytorch(kind, shape, kernel, stride, widths, dilation):
    def theirs(x):
        if kind == "max":
            return getattr(F, f"max_pool{len(kernel)}d")(F.pad(x, widths, value=-INF), kernel, stride, 0, dilation)
        taps, add = x.new_ones(shape[1], 1, *kernel), getattr(F, f"conv{len(kernel)}d")
        total, inside = (add(F.pad(y, widths), taps, None, stride, 0, dilation, shape[1]) for y in (x, x**0))
        return total / (taps[0].numel() if kind == "avg_include_padding" else inside)

    def ours(x):
        return ops.pool(x, kind, kernel, stride, widths[-2::-2], widths[::-2], dilation)

    assert_matches(ours, theirs, randn(*shape))


def test_the_first_of_equal_maxima_gets_the_gradient():
    x = randn(2, 8, 7, 7).round().to(memory_format=torch.channels_last)
    assert_matches(lambda x: ops.pool(x, "max", 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1), x)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [((2, 2, 5, 6), (3, 2, 1, 1)), ((1, 1, 6, 7), ((5, 3), 1, (2, 1), (1, 2))), ((1, 2, 2, 3), (4, 4, (1, 1), 1))],
)
def test_padding_does_not_take_the_gradient_of_a_window_of_minus_infinity(shape, settings):
    kernel, stride, padding, dilation = settings
    x = randn(*shape)
    x[0, 0], x[x < 1] = -INF, -INF
    ours = partial(ops.pool, kind="max", kernel=kernel, stride=stride, padding=padding, dilation=dilation)
    assert_matches(ours, lambda x: F.max_pool2d(x, *settings), x)


def test_values_that_are_not_finite():
    pool = partial(ops.pool, tensor([[[-INF, -INF, 1, NAN, INF, 2]]]), kernel=2, stride=2)
    assert_same(pool("max"), [[[-INF, NAN, INF]]])
    assert_same(pool("avg_include_padding"), [[[-INF, NAN, INF]]])


def test_padding_never_wins_among_integers():
    assert_same(ops.pool(tensor([[[-128, -7, -9]]], torch.int8), "max", 2, padding=1), [[[-128, -7, -7, -9]]])


@KINDS
@pytest.mark.parametrize(
    "x", ["bf16[N, 3, 6, 4]{nhwc}", "f8_e4m3[N, 3, 6]", "u8[N, 3, 6, 4]", "s4[N, 3, 8]", "f16[N, 9, 5, 4]{nChw8c}"]
)
def test_types_and_layouts(kind, x):
    check(compiled(f"%x: {x}", f"%y = pool(%x, kind = {kind}, kernel = 3, stride = 2, padding = 1)"), N=2)


@pytest.mark.parametrize(
    ("shape", "kind", "kernel", "message"),
    [
        ((4, 4), "max", 2, "1 to 3 spatial dims"),
        ((1, 1, 4), "avg", 2, "unknown kind"),
        ((1, 1, 4), "max", 5, "does not fit"),
        ((1, 1, 4), "max", 0, "kernel needs"),
    ],
)
def test_mistakes(shape, kind, kernel, message):
    with pytest.raises(dnnc.Error, match=message):
        ops.pool(randn(*shape), kind, kernel)
