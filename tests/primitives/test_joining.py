import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, assert_matches, assert_same, check, compiled, randn, tensor

import dnnc
from dnnc import ops


@pytest.mark.parametrize(("axis", "sizes"), [(0, [2, 1]), (1, [3, 0, 1, 5]), (-1, [0, 16, 16]), (1, [4])])
def test_concat(axis, sizes):
    parts = [randn(n, 2, 3).movedim(0, axis) for n in sizes]
    assert_matches(lambda *parts: ops.concat(*parts, axis=axis), lambda *parts: torch.cat(parts, axis), *parts)


def test_concat_copies_exactly():
    assert_same(ops.concat(tensor([NAN, -INF]), tensor([1, INF]), axis=0), [NAN, -INF, 1, INF])
    assert_same(ops.concat(tensor([2**60 + 1], torch.long), tensor([-3], torch.int8), axis=0), [2**60 + 1, -3])


def test_tensors_may_come_as_one_list():
    a, b = tensor([1, 2]), tensor([10, 20])
    assert_same(ops.concat([a, b, a], axis=0), [1, 2, 10, 20, 1, 2])
    assert_same(ops.sum((a, b), scales=[2, -1], dtype=torch.int8), [-8, -16])
    assert ops.sum([a, b], out=a) is a
    assert_same(a, [11, 22])


def test_sum_broadcasts():
    tensors = randn(3, 4), randn(4), randn(2, 1, 1)
    assert_matches(lambda *x: ops.sum(*x, scales=[0.5, 1, -3]), lambda a, b, c: a / 2 + b - 3 * c, *tensors)


def test_a_sum_rounds_once():
    assert_same(ops.sum(*tensor([[100], [100], [-90]], torch.int8)), [110])
    assert_same(ops.sum(*tensor([[2048], [1], [1]], torch.half)), [2050])


@pytest.mark.parametrize("group_size", [1, 2, 3, 12])
def test_shuffle(group_size):
    x = randn(2, 12, 3, 2)
    assert_matches(lambda x: ops.shuffle(x, 1, group_size), lambda x: F.channel_shuffle(x, 12 // group_size), x)


@pytest.mark.parametrize(
    ("a", "b", "statement"),
    [
        ("f32[N, 5, 2, 2]{nChw8c}", "f16[N, 6, 2, 2]{nhwc}", "concat(%a, %b, axis = 1) : bf16{nChw8c}"),
        ("f8_e4m3[N, 3]", "f8_e4m3[M, 3]", "concat(%a, %b, axis = 0)"),
        ("u4[N, 6]", "s4[N, 2]", "concat(%a, %b, axis = 1) : s4"),
        ("s8[N, 10, 2, 2]{nChw8c}", "u8[N, 10, 1, 1]", "sum(%a, %b) |> shuffle(axis = 1, group_size = 5) : {nChw8c}"),
    ],
)
def test_types_and_layouts(a, b, statement):
    check(compiled(f"%a: {a}, %b: {b}", f"%y = {statement}"), N=3, M=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.concat(x, x.T, axis=0), "differ in a dim other than 0"),
        (lambda x: ops.concat(x, x[0], axis=0), "differ in a dim"),
        (lambda x: ops.concat(x, x, axis=2), "out of range"),
        (lambda x: ops.concat(x, x), "needs 'axis'"),
        (lambda x: ops.concat([x, x], 0), "needs 'axis'"),
        (lambda x: ops.concat([], axis=0), "needs 'parts'"),
        (lambda x: ops.sum(), "needs 'parts'"),
        (lambda x: ops.sum(x, x, scales=[1]), "as many scales"),
        (lambda x: ops.shuffle(x, 1, 2), "must divide"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(dnnc.Error, match=message):
        call(randn(2, 3))
