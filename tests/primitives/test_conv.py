from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, INF, NAN, assert_matches, assert_same, check, compiled, inputs_for, randn, tensor

import dnnc
from dnnc import ops

assert_near = partial(assert_matches, atol=2e-5)
GEOMETRIES = pytest.mark.parametrize(
    ("x", "w", "stride", "before", "after", "dilation", "groups"),
    [
        ((2, 3, 11), (4, 3, 3), [2], [2], [0], [2], 1),
        ((1, 1, 9), (1, 1, 2), [3], [-1], [2], [1], 1),
        ((2, 4, 7, 6), (6, 2, 3, 2), [2, 1], [1, 0], [1, -1], [1, 3], 2),
        ((2, 3, 5, 8), (5, 3, 1, 1), [2, 3], [0, 1], [0, 0], [1, 1], 1),
        ((2, 3, 6, 5), (3, 1, 3, 3), [1, 1], [1, 1], [1, 1], [1, 1], 3),
        ((2, 3, 9, 5), (6, 1, 3, 2), [4, 2], [1, 0], [2, 1], [2, 3], 3),
        ((1, 2, 3, 4, 5), (3, 2, 2, 3, 2), [1, 2, 2], [0, 1, 1], [1, 1, 0], [1, 1, 2], 1),
        ((0, 2, 4, 4), (3, 2, 2, 2), [1, 1], [0, 0], [0, 0], [1, 1], 1),
    ],
)


def widths(before, after):
    return [width for pair in zip(before[::-1], after[::-1], strict=True) for width in pair]


@GEOMETRIES
def test_conv(x, w, stride, before, after, dilation, groups):
    def theirs(x, w):
        return getattr(F, f"conv{len(stride)}d")(F.pad(x, widths(before, after)), w, None, stride, 0, dilation, groups)

    assert_near(lambda x, w: ops.conv(x, w, stride, before, after, dilation, groups), theirs, randn(*x), randn(*w))


@GEOMETRIES
def test_deconv(x, w, stride, before, after, dilation, groups):
    def theirs(x, w):
        w = w.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        y = getattr(F, f"conv_transpose{len(stride)}d")(x, w.contiguous(), None, stride, 0, 0, groups, dilation)
        return F.pad(y, [-width for width in widths(before, after)])

    assert_near(lambda x, w: ops.deconv(x, w, stride, before, after, dilation, groups), theirs, randn(*x), randn(*w))


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double])
@pytest.mark.parametrize("groups", [1, 8])
def test_channels_last_in_other_floats(dtype, groups):
    x, w = (
        randn(2, 8, 5, 5, dtype=dtype).to(memory_format=torch.channels_last),
        randn(8, 8 // groups, 3, 3, dtype=dtype),
    )
    ours, theirs, eps = *(partial(f, padding=1, groups=groups) for f in (ops.conv, F.conv2d)), torch.finfo(dtype).eps
    assert_matches(ours, theirs, x, w, rtol=eps, atol=100 * eps if dtype is torch.double else eps)
    assert ours(x, w).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("x", "w", "result"),
    [
        ("f8_e4m3[2, 10, 5, 4]", "f8_e5m2[6, 10, 3, 2]", "f16"),
        ("u8[2, 10, 5, 4]{nhwc}", "s8[6, 10, 3, 2]", "s32"),
        ("f16[2, 10, 5, 4]", "s4[6, 10, 3, 2]", "f32"),
        ("f32[2, 10, 5, 4]{nChw8c}", "f32[6, 10, 3, 2]{OIhw4i16o4i}", "{nChw16c}"),
    ],
)
@pytest.mark.parametrize("op", ["conv", "deconv"])
def test_types_and_layouts(op, x, w, result):
    check(compiled(f"%x: {x}, %w: {w}", f"%y = {op}(%x, %w, stride = 2, padding = 1) : {result}"))


@pytest.mark.parametrize(("codes", "groups"), [("u8", 1), ("s8", 2), ("u8", 4)])
def test_the_padding_of_quantized_values_is_their_zero_point(codes, groups):
    function = compiled(
        f"%x: {codes}[2, 4, 5, 5]{{nhwc}}, %w: s8[4, {4 // groups}, 3, 3], %step: f32[4, 1, 1, 1]",
        f"""%a = dequantize(%x, 0.25, 100) %b = dequantize(%w, %step, -3)
        %y = conv(%a, %b, padding = 1, groups = {groups}) |> quantize(256, 7) : {codes}""",
    )
    x, w, _ = inputs_for(function)
    step = tensor([1, 0.5, 0.25, 2]).view(4, 1, 1, 1)
    y = F.conv2d((x.double() - 100) / 4, (w.double() + 3) * step, padding=1, groups=groups)
    assert_same(function(x, w, step), (y / 256 + 7).round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max))


def test_the_scales_of_quantized_factors_get_gradients():
    x, w = (torch.randint(-9, 9, shape, dtype=torch.int8, device=DEVICE) for shape in ((2, 3, 6), (4, 3, 2)))
    ours = dnnc.jit(lambda s, t: ops.conv(ops.dequantize(x, s, 2, dtype="f16"), ops.dequantize(w, t, dtype="f16")))
    scales = tensor(0.5), tensor([1, 2, 0.25, 4]).view(4, 1, 1)
    assert_matches(ours, lambda s, t: F.conv1d((x - 2) * s, w * t), *scales, rtol=2e-3)


def test_the_batch_and_a_sequences_length_may_be_names():
    function = compiled("%x: f32[N, 4, L], %w: f32[3, 4, 3]", "%y = conv(%x, %w, stride = 2, padding = 1)")
    assert [check(function, N=n, L=length).shape for n, length in ((2, 9), (1, 1))] == [(2, 3, 5), (1, 3, 1)]


@pytest.mark.parametrize("groups", [1, 2])
def test_values_that_are_not_finite_reach_only_their_windows(groups):
    x = tensor([[NAN, 1, 2, 3, 4, 5, INF]] * 2)[None]
    y = ops.conv(x, torch.ones(2, 2 // groups, 3, device=DEVICE), padding=1, groups=groups)
    assert_same(y[0, 1] * groups / 2, [NAN, NAN, 6, 9, 12, INF, INF])


def test_the_result_may_replace_the_input():
    x, w = randn(2, 3, 40), randn(3, 3, 3)
    expected = ops.conv(x, w, padding=1)
    assert ops.conv(x, w, padding=1, out=x) is x
    torch.testing.assert_close(x, expected)


@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        ((4, 3, 2, 2), {}, "4 channels in 1 group"),
        ((3, 2, 2, 2), {"groups": 2}, "4 channels in 2 group"),
        ((4, 4, 2), {}, "3 to 5 dims"),
        ((4, 4, 3, 3), {"dilation": 3}, "spans 7 does not fit in 5"),
        ((4, 4, 2, 2), {"stride": 0}, "stride needs 2 entries from 1"),
        ((4, 4, 2, 2), {"padding": [1, 1, 1]}, "padding needs 2 entries"),
        ((4, 4, 2, 2), {"padding": "same"}, "must be an integer"),
    ],
)
def test_mistakes(w, options, message):
    with pytest.raises(dnnc.Error, match=message):
        ops.conv(randn(1, 4, 5, 5), randn(*w), **options)


def test_a_post_operand_of_phases_that_share_a_product(choose):
    choose(lambda legal: next((x for x in legal if getattr(x, "reads_early", False)), legal[0]))
    body = "%y = deconv(%x, %w, stride = [3, 2], padding = [0, 1], dilation = [3, 3]) |> add(%r)"
    check(compiled("%x: bf16[2, 3, 4, 7], %w: bf16[1, 3, 1, 7], %r: bf16[2, 1, 10, 29]", body))


def test_depthwise_weights_that_outnumber_the_input():
    ours, theirs = (partial(f, stride=2, padding=1, groups=4) for f in (ops.conv, F.conv2d))
    assert_near(ours, theirs, randn(1, 4, 2, 3), randn(4, 1, 3, 3))
