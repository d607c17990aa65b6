"""Patches and taps: each form against float64 and PyTorch, with odd sizes and gradients."""

import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, assert_matches, assert_same, check, compiled, kernels_for, randn, tensor

import dnnc
from dnnc import ops

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def pooling(kind, kernel, stride, padding):
    def ours(x):
        return ops.pool(x, kind=kind, kernel=[kernel] * 2, stride=[stride], padding=[padding])

    if kind == "max":
        return ours, lambda x: F.max_pool2d(x, kernel, stride, padding)
    # PyTorch 2.11's gradient on a GPU forgets the padding where the channels are last.
    return ours, lambda x: F.avg_pool2d(x.contiguous(), kernel, stride, padding, False, kind == "avg_include_padding")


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


def largest(legal, is_wanted=lambda _: True):
    """The most lanes for a thread, and then a patch of about 12."""
    return max(
        filter(is_wanted, legal), key=lambda c: (math.prod(c.lanes) // c.threads, -abs(math.prod(c.unroll) - 12))
    )


@pytest.mark.parametrize("name", ["depthwise 5/2", "depthwise 7/1", "avg 5/3"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_window_in_a_loop(name, layout, choose):
    choose(
        lambda legal: largest(
            legal, lambda c: getattr(c, "looped", 1) or not any(getattr(x, "looped", 0) for x in legal)
        )
    )
    functions, shape, *weights = CASES[name]
    x = randn(*shape).contiguous(memory_format=LAYOUTS[layout])
    assert_matches(*functions, x, *(randn(*w) for w in weights), atol=2e-5)


@pytest.mark.parametrize(
    ("shape", "kernel", "padding"), [([2, 4, 37], [4], 3), ([2, 4, 4, 5, 6], [3, 3, 3], 1), ([1, 2, 6, 7], [9, 9], 4)]
)
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_other_ranks_and_more_taps_than_are_unrolled(shape, kernel, padding, is_channels_last):
    x = randn(*shape)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else x
    assert_matches(*depthwise(1, padding), x, randn(shape[1], 1, *kernel), atol=2e-5)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "s8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_narrow_types_with_any_batch(dtype, layout, choose):
    choose(largest)
    parameters = f"%x: {dtype}[B, 16, 7, 8]{{{layout}}}, %w: {dtype}[16, 1, 3, 3]"
    function = compiled(parameters, "%y = conv(%x, %w, padding = [1], groups = 16) |> relu() : f32")
    for batch in (3, 4):
        check(function, B=batch)
    assert any(kernel.name == "f_window_pack" for kernel in function.kernels) == (layout == "nhwc")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pieces", [1, 3])
def test_a_weight_gradient_over_several_steps_with_a_prologue(layout, pieces, choose):
    """Patches overhang the image, where `exp` of a masked load is not 0."""
    seen = []

    def pick(legal):
        seen.append(legal[0].schedule)
        return replace(legal[0], unroll=(1, 2, 3), pieces=pieces) if legal[0].schedule == "taps" else legal[0]

    choose(pick)
    ours, theirs = depthwise(1, 1)
    x, w = randn(5, 4, 23, 19).contiguous(memory_format=LAYOUTS[layout]) / 4, randn(4, 1, 3, 3) / 4
    fused = dnnc.jit(lambda x, w: ours(x.exp(), w).exp())
    assert_matches(fused, lambda x, w: theirs(x.exp(), w).exp(), x, w, atol=1e-3)
    assert "taps" in seen


@pytest.mark.parametrize(
    ("window", "winner"), [([1, 3, 3, 2], 1), ([-0.0, 0, -1, 0], 0), ([5, NAN, INF, 1], 1), ([-INF] * 4, 0)]
)
def test_the_first_maximum_gets_the_gradient(window, winner):
    x = tensor(window).view(1, 1, 2, 2).repeat(1, 1, 2, 2).requires_grad_()
    ops.pool(x, kind="max", kernel=[2, 2], stride=[2]).sum().backward()
    assert_same(x.grad, torch.eye(4)[winner].view(1, 1, 2, 2).repeat(1, 1, 2, 2))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "body",
    [
        "pool(%x, kind = max, kernel = [3, 3], stride = [2], padding = [1])",
        "resample(%x, size = [112, 112], kind = linear)",
        "conv(%x, %w, padding = [1], groups = 96)",
    ],
)
def test_first_choices_move_vectors_and_convert_no_layout(body, layout, capability):
    function = compiled(f"%x: bf16[64, 96, 56, 56]{{{layout}}}, %w: bf16[96, 1, 3, 3]", f"%y = {body}")
    asm = kernels_for(function, capability)[-1].compile().asm
    assert "convert_layout" not in asm["ttgir"]
    assert "st.global.b16" not in asm["ptx"]
