import inspect

import pytest
import torch
from support import INF, assert_same, randn, tensor

import dnnc
from dnnc import ops


def test_an_op_documents_itself():
    assert str(inspect.signature(ops.softmax)).startswith("(x, axis, inf_as_zero=False, *, dtype=None")
    assert all(getattr(ops, name).__doc__ for name in ops.__all__)


def test_constants_are_told_apart():
    assert [ops.div(tensor([1]), zero).item() for zero in (0.0, -0.0)] == [INF, -INF]
    assert_same(ops.sub(1, b=tensor([3])), [-2])


def test_other_sizes_find_the_same_kernel():
    sources = set()
    for rows in (2, 3, 50, 90):
        ops.relu(randn(rows, 7))
        sources.add(ops.relu.kernels[0].source)
    assert len(sources) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.softmax(x), "needs 'axis'"),
        (lambda x: ops.softmax(x, axsi=1), "did you mean 'axis'"),
        (lambda x: ops.softmax(x, 1, True, 3), "too many"),
        (lambda x: ops.softmax(x, 2), "out of range"),
        (lambda x: ops.softmax(x.cpu().numpy(), 1), "ndarray"),
        (lambda x: ops.softmax(x.short(), 1), "torch.int16 is not supported"),
        (lambda x: ops.softmax(x, 1, dtype="fp16"), "did you mean 'f16'"),
        (lambda x: ops.softmax(x, 1, layout="nchw"), "has 4 dims"),
        (lambda x: ops.reduce(x, "avg", [0]), "unknown kind 'avg'"),
        (lambda x: ops.reshape(x, ["a"]), "unknown dim 'a'"),
        (lambda x: ops.add(x, x.T), r"\[2, 3\] and \[3, 2\] do not broadcast"),
        (lambda x: ops.add(x, 10**400), "too large"),
        (lambda x: ops.lrn(x[None], 10**30, 1, 1, 1), "size must be from 1"),
        (lambda x: torch.vmap(ops.relu)(x), "no part in torch.func"),
        (lambda x: ops.relu(x, out=x.half()), "must be torch.float32"),
    ],
)
def test_mistakes_point_at_the_callers_line(call, message):
    with pytest.raises(dnnc.Error, match=rf"test_ops.py:\d+:\d+: .*{message}.*\n.*lambda x: "):
        call(randn(2, 3))


def test_an_unknown_op():
    with pytest.raises(dnnc.Error, match="did you mean 'softmax'"):
        _ = ops.sofmax
    assert not hasattr(ops, "sofmax")


def test_a_tensor_whose_memory_was_freed():
    x = randn(1000)
    ops.relu(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(dnnc.Error, match="no memory"):
        ops.relu(x)


def test_forward_mode_is_refused():
    x = randn(3)
    ops.exp(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(dnnc.Error, match="forward-mode"):
        ops.exp(torch.autograd.forward_ad.make_dual(x, x))
