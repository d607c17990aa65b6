import pytest
import torch
from support import INF, NAN, assert_matches, assert_same, compiled, randn, tensor

import dnnc
from dnnc import ops

KINDS = [
    ("sum", {}, lambda x, axes: x.sum(axes)),
    ("mean", {}, lambda x, axes: x.mean(axes)),
    ("min", {}, torch.amin),
    ("max", {}, torch.amax),
    ("logsumexp", {}, torch.logsumexp),
    ("norm_lp_sum", {}, lambda x, axes: x.norm(2, axes)),
    ("norm_lp_sum", {"p": INF}, lambda x, axes: x.norm(INF, axes)),
    ("norm_lp_sum", {"p": 1.5, "eps": 2}, lambda x, axes: ((x.abs() ** 1.5).sum(axes) + 2) ** (1 / 1.5)),
    ("norm_lp_max", {"p": 3, "eps": 4}, lambda x, axes: (x.abs() ** 3).sum(axes).clamp(min=4) ** (1 / 3)),
    ("norm_lp_power_p_max", {"p": 1, "eps": 3}, lambda x, axes: x.abs().sum(axes).clamp(min=3)),
    ("norm_lp_power_p_sum", {"p": 0.5, "eps": 1}, lambda x, axes: x.abs().sqrt().sum(axes) + 1),
]


@pytest.mark.parametrize(("kind", "options", "theirs"), KINDS)
@pytest.mark.parametrize("axes", [[-1], [0, 2], [0, 1, 2]])
def test_against_pytorch(kind, options, theirs, axes):
    assert_matches(
        lambda x: ops.reduce(x, kind, axes, **options, keep_dims=False), lambda x: theirs(x, axes), randn(4, 5, 6)
    )


def test_gradients_at_zeros_and_ties():
    x = tensor([[2, 3, 4], [2, 0, 4], [0, 0, 4], [4, 1, 4], [0, 0, 0]])
    assert_matches(lambda x: ops.reduce(x, "mul", 1), lambda x: x.prod(1, True), x)
    assert_matches(lambda x: ops.reduce(x, "max", 1), lambda x: x.amax(1, True), x)
    assert_matches(lambda x: ops.reduce(x, "norm_lp_sum", 1), lambda x: x.norm(2, 1, True), x)


def test_the_first_extreme_wins_and_nan_beats_all():
    x = tensor([[1, 7, 7, -2, -2], [0, NAN, 9, NAN, -9], [-INF] * 5])
    assert_same(ops.reduce(x, "argmax", 1, keep_dims=False), [1, 1, 0])
    assert_same(ops.reduce(x, "argmin", 1, keep_dims=False), [3, 1, 0])
    assert_same(ops.reduce(x, "max", 1, keep_dims=False), [7, NAN, -INF])
    assert_same(ops.reduce(tensor([[INF, 1], [-INF, -INF]]), "logsumexp", 1), [[INF], [-INF]])


def test_argmax_counts_row_major_whatever_the_layout():
    x = randn(6, 5, 4).permute(2, 1, 0)
    assert_same(ops.reduce(x, "argmax", [0, 1, 2], keep_dims=False), x.argmax())


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("sum", 0), ("mul", 1), ("mean", NAN), ("max", -INF), ("logsumexp", -INF), ("norm_lp_sum", 0)],
)
def test_over_nothing(kind, expected):
    assert_same(ops.reduce(randn(2, 0), kind, [1]), [[expected]] * 2)


def test_argmax_of_nothing():
    with pytest.raises(dnnc.Error, match="empty"):
        ops.reduce(randn(2, 0), "argmax", [1])


def test_integers_are_exact_and_saturate():
    assert_same(ops.reduce(tensor([2**30, 2**30, -(2**30), 1], torch.int32), "sum", 0), [2**30 + 1])
    assert_same(ops.reduce(tensor([[-100] * 41, [100] * 40 + [0]], torch.int8), "mul", 1), [[-128], [0]])
    assert_same(ops.reduce(tensor([[2**62, 2**62], [2**62, 1]], torch.int64), "sum", 1), [[2**63 - 1], [2**62 + 1]])


def test_alignment_is_not_assumed():
    x, total = tensor(range(1025), torch.half), compiled("%x: f16[N]", "%y = reduce(%x, kind = sum, axes = [0]) : f32")
    assert (total(x).item(), total(x[1:]).item()) == (524800, 524800)


def test_integers_over_nothing_give_their_own_limits():
    assert_same(ops.reduce(randn(1, 0) > 0, "max", 1), [[False]])
    assert_same(ops.reduce(randn(1, 0).byte(), "min", 1, dtype="s32"), [[255]])
