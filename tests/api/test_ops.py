import inspect

import pytest
import torch
from support import assert_same, randn, tensor

import dnnc
from dnnc import ops


def test_an_op_documents_itself():
    assert str(inspect.signature(ops.softmax)).startswith("(x, axis, inf_as_zero=False, *, dtype=None")
    assert all(getattr(ops, name).__doc__ for name in ops.__all__)


def test_constants_are_told_apart():
    x = tensor([2**24 + 1], torch.int32)
    assert [ops.add(x, number).item() for number in (2, 2.0)] == [2**24 + 3, 2**24 + 2]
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
        (lambda x: ops.add(1, 2), "needs a torch tensor"),
        (lambda x: ops.relu(x, out=x.half()), "must be torch.float32"),
    ],
)
def test_mistakes_point_at_the_callers_line(call, message):
    with pytest.raises(dnnc.Error, match=rf"test_ops.py:\d+:\d+: .*{message}.*\n.*lambda x: ops"):
        call(randn(2, 3))


def test_an_unknown_op():
    with pytest.raises(dnnc.Error, match="did you mean 'softmax'"):
        _ = ops.sofmax
    assert not hasattr(ops, "sofmax")
