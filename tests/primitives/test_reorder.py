import itertools

import pytest
import torch
from support import DEVICE, INF, NAN, assert_matches, assert_same, compiled, randn, tensor

import dnnc
from dnnc import ops
from dnnc.ir.dtypes import DTYPES, F32
from dnnc.runtime.evaluator import round_to

WHOLE = [dtype for dtype in DTYPES.values() if not dtype.is_nibble]
EDGES = [
    0,
    -0.0,
    0.5,
    1.5,
    2.5,
    -2.75,
    127.5,
    -129,
    255.5,
    300,
    464,
    65520,
    2**31,
    -3e9,
    1e19,
    -3e38,
    1e-3,
    1e-7,
    1e-41,
]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(WHOLE, WHOLE)), ids=str)
def test_every_conversion(source, target):
    x = round_to(torch.tensor([*EDGES, INF, -INF, NAN]).double(), source).to(source.storage)
    exact = x.double() if source.is_float else x.long()
    expected = round_to(exact.float() if target.is_float and target.bits < 64 else exact, target)
    assert_same(ops.reorder(x.to(DEVICE), dtype=target.name), expected.float() if target is F32 else expected)


def test_quantize_rounds_half_to_even_and_saturates():
    assert_same(ops.quantize(tensor([0.5, 1.5, 2.5, 2.75, -2.75], torch.half), 1, dtype="s8"), [0, 2, 2, 3, -3])
    assert_same(ops.quantize(tensor([0.5, 1.5]), 1, 1, dtype="s8"), [2, 2])
    assert_same(ops.quantize(tensor([3e38, -3e38, NAN]), 1e-3, dtype="s8"), [127, -128, 0])
    assert_same(ops.quantize(tensor([1.55]), tensor(0.1), dtype="s8"), [15])


def test_groups():
    def theirs(x, scale, zero):
        return (x - zero.repeat_interleave(3, 1)) * scale.repeat_interleave(4, 0)

    assert_matches(ops.dequantize, theirs, randn(8, 6), randn(2, 6), randn(1, 2))
    with pytest.raises(dnnc.Error, match=r"\[3, 6\] neither broadcasts to \[8, 6\] nor divides"):
        ops.quantize(randn(8, 6), randn(3, 6))


def test_groups_of_a_named_dim():
    function = compiled("%x: f32[N], %s: f32[G]", "%y = dequantize(%x, %s)")
    for size, groups in ((6, 2), (6, 3), (8, 2)):
        x, scale = randn(size), randn(groups)
        assert_same(function(x, scale), x * scale.repeat_interleave(size // groups))


def test_a_declared_rounding_survives_fusion():
    function, x = compiled("%x: f32[50]", "%half = reorder(%x) : bf16 %y = reorder(%half) : f32"), randn(50)
    assert_same(function(x), x.bfloat16())
    assert len(function.kernels) == 1


def test_layouts_through_ops():
    x = randn(2, 5, 3, 4)
    assert ops.reorder(x, layout="nhwc").is_contiguous(memory_format=torch.channels_last)
    blocked = ops.reorder(x, layout="nChw8c")
    assert blocked.shape == (2, 1, 3, 4, 8)
    assert_same(ops.reorder(dnnc.Typed(blocked, "f32[2, 5, 3, 4]{nChw8c}")), x)


def test_a_result_keeps_its_source_order_by_default():
    x = randn(2, 5, 3, 4).contiguous(memory_format=torch.channels_last)
    assert ops.softmax(x, 1).stride() == ops.add(randn(5, 1, 1), x).stride() == x.stride()


def test_f64_is_rounded_once():
    x = tensor([1 + 2**-11 + 2**-40, 1 + 2**-11, -1 - 3 * 2**-11 + 2**-40, 1e300, 1e-300], torch.double)
    assert_same(ops.reorder(x, dtype="f16"), [1 + 2**-10, 1, -1 - 2**-10, INF, 0])
