import pytest
import torch.nn.functional as F
from support import assert_matches, assert_same, compiled, randn

import dnnc
from dnnc import ops


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: ops.reshape(x, [6, -1]), lambda x: x.reshape(6, -1)),
        (lambda x: ops.transpose(x, [2, 0, -2]), lambda x: x.permute(2, 0, 1)),
        (lambda x: ops.slice(x, -1, 1, 8, 3), lambda x: x[..., 1:8:3]),
        (lambda x: ops.slice(x, 0, -1), lambda x: x[-1:]),
        (lambda x: ops.slice(x, 0, 3, 1), lambda x: x[3:1]),
        (lambda x: ops.broadcast(x, [2, 4, 3, 9]), lambda x: x.expand(2, 4, 3, 9)),
        (lambda x: ops.pad(x, [0, 1, 2], [1, 0, 3], 1.5), lambda x: F.pad(x, (2, 3, 1, 0, 0, 1), value=1.5)),
    ],
)
def test_against_pytorch(ours, theirs):
    assert_matches(ours, theirs, randn(4, 1, 9))


def test_views_cost_no_kernel():
    body = (
        "%y = transpose(%x, order = [1, 0]) |> pad(before = [0, 1], after = [0, 1]) |> reshape(shape = [-1]) |> abs()"
    )
    function, x = compiled("%x: f32[B, 6]", body), randn(5, 6)
    assert_same(function(x), F.pad(x.T, (1, 1)).flatten().abs())
    assert len(function.kernels) == 1


def test_padding_nothing():
    assert_same(ops.pad(randn(2, 0), [0, 1], [0, 1], 7), [[7, 7]] * 2)


def test_a_reshape_that_depends_on_the_call():
    function = compiled("%x: f32[N]", "%y = reshape(%x, shape = [4, -1])")
    assert function(randn(12)).shape == (4, 3)
    with pytest.raises(dnnc.Error, match=r"2:8: cannot reshape \[10\]"):
        function(randn(10))


def test_iota():
    assert_same(ops.iota([2, 3], -1), [[0, 1, 2]] * 2)


def test_many_tangled_views():
    expected = x = randn(4, 6)
    for _ in range(40):
        expected = expected.T.reshape(4, 6)
    chain = " |> transpose(order = [1, 0]) |> reshape(shape = [4, 6])" * 40
    assert_same(compiled("%x: f32[4, 6]", f"%y = reorder(%x){chain}")(x), expected)
