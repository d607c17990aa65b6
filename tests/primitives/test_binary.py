import pytest
import torch
from support import INF, NAN, assert_matches, assert_same, compiled, randn, tensor

from dnnc import ops


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "min", "max", "eq", "ne", "lt", "le", "gt", "ge"])
def test_against_pytorch(name):
    assert_matches(lambda a, b: getattr(ops, name)(a, b), getattr(torch, name), randn(5, 1, 7), randn(3, 1))


def test_select_prelu_and_accumulate():
    a, b = randn(4, 9), randn(9)
    assert_matches(ops.select, lambda a, b, c: torch.where(c, a, b), a, b, randn(4, 1) > 0)
    assert_matches(ops.prelu, torch.nn.functional.prelu, a, b)
    assert_matches(lambda x, old: ops.accumulate(x, old, 0.5, 3), lambda x, old: x + 0.5 * (old - 3), a, b)


@pytest.mark.parametrize("op", [ops.min, ops.max])
def test_min_and_max_pass_nan_on(op):
    assert op(tensor([NAN, 1]), tensor([1, NAN])).isnan().all()


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integers_are_exact_and_saturate(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = tensor([high, low, high - 2], dtype)
    assert_same(ops.add(x, tensor([1, -1, 1], dtype)), [high, low, high - 1])
    assert_same(ops.mul(x, tensor([high, high, -1], dtype)), [high, low, 2 - high])


@pytest.mark.parametrize("divisor", [0.1, 3.0, -7e-3, 1e-41, 3e38, 1.9999999, 0.0, INF])
def test_division_by_a_shared_value_is_correctly_rounded(divisor):
    x = torch.cat([randn(5000) * scale for scale in (1, 1e-20, 1e20)] + [tensor([0, -0.0, INF, NAN])])
    got, expected = ops.div(x, tensor(divisor)), (x.double() / tensor(divisor).double()).float()
    is_normal = ~(expected.abs() < torch.finfo().tiny)
    assert_same(got[is_normal], expected[is_normal])
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-45, equal_nan=True)
    assert_same(got[:-4].signbit(), expected[:-4].signbit())


def test_a_declared_f32_is_rounded_before_it_is_added():
    x = tensor([1 + 2**-12])
    assert_same(compiled("%x: f32[1]", "%p = mul(%x, %x) %y = sub(%p, 1)")(x), [2**-11])


@pytest.mark.parametrize(
    "op",
    [
        lambda x: ops.max(x, -INF),
        lambda x: ops.clip(x, 0.5, 1e10),
        lambda x: ops.select(x, 0.0, 1),
        lambda x: ops.accumulate(0, x, scale=1.0, dtype="s32"),
        lambda x: ops.slice(ops.pad(x, [0], [1], -INF), 0, 0, 1),
    ],
)
def test_a_float_constant_does_not_round_integers(op):
    assert_same(op(tensor([2**24 + 1], torch.int32)), [2**24 + 1])
