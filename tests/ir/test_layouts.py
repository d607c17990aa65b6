import pytest
import torch
from support import assert_same, compiled, randn, tensor

import dnnc
from dnnc.ir.layouts import parse_layout


@pytest.mark.parametrize(
    ("tag", "order", "blocks"),
    [
        ("acdb", (0, 2, 3, 1), ()),
        ("nhwc", (0, 2, 3, 1), ()),
        ("cn", (1, 0), ()),
        ("ntc", (1, 0, 2), ()),
        ("hwio", (2, 3, 1, 0), ()),
        ("ldgoi", (0, 1, 3, 4, 2), ()),
        ("nChw16c", (0, 1, 2, 3), ((1, 16),)),
        ("OIhw4i16o4i", (0, 1, 2, 3), ((1, 4), (0, 16), (1, 4))),
    ],
)
def test_tags(tag, order, blocks):
    assert (parse_layout(tag).order, parse_layout(tag).blocks) == (order, blocks)


@pytest.mark.parametrize("tag", ["aab", "nchx", "nChw", "nchw8c", "aB0b", "aB8c"])
def test_bad_tags(tag):
    with pytest.raises(dnnc.Error, match=tag):
        parse_layout(tag)


def test_blocked_padding_is_written_as_zeros_and_never_read():
    x = randn(2, 19, 3)
    blocked = compiled("%x: f32[2, 19, 3]", "%y = add(%x, 1) : {nCw16c}")(x)
    assert_same(blocked, torch.nn.functional.pad(x + 1, (0, 0, 0, 13)).view(2, 2, 16, 3).transpose(2, 3))
    blocked[:, 1, :, 3:] = float("nan")
    assert_same(
        compiled("%x: f32[2, 19, 3]{nCw16c}", "%y = reduce(%x, kind = max, axes = [1])")(blocked), (x + 1).amax(1, True)
    )


def test_nibbles_go_low_first_along_the_last_dim_in_memory():
    x = tensor([[1, -2], [9, -9]])
    assert_same(compiled("%x: f32[2, 2]", "%y = reorder(%x) : s4")(x), [[0xE1], [0x87]])
    packed = compiled("%x: f32[2, 2]", "%y = reorder(%x) : s4{ba}")(x)
    assert_same(packed, [[0x71, 0x8E]])
    assert_same(compiled("%x: s4[A, B]{ba}", "%y = reorder(%x) : f32")(packed), [[1, -2], [7, -8]])
