"""What a caller may do to any op: write over its inputs, change them before the backward pass, or hand it odd ones."""

import inspect

import pytest
import torch
from support import DEVICE, assert_same, randn

import dnnc
from dnnc import ops
from dnnc.api.eager import OPS

LRN = {"size": 3, "alpha": 1, "beta": 0.75, "k": 1}
X, IMAGE, HEADS = (3, 20, 20), (3, 4, 5, 6), (3, 2, 9, 8)


def places(x):
    return (torch.arange(x.numel(), device=DEVICE) * 7 % 20).view(x.shape)


def seed():
    return torch.tensor(5, device=DEVICE)


def layer(gates):
    return (2, 3, 4), (1, 1, 4, gates, 4), (1, 1, 4, gates, 4), (1, 1, gates, 4), (1, 1, 3, 4)


def elementwise(op):
    """Those of the ops that need nothing but tensors of one shape."""
    needed = [x for x in inspect.signature(op).parameters.values() if x.default is x.empty]
    return op, *[X] * (2 if op is ops.sum else len(needed))


def given(op, *arguments, **settings):
    return lambda *tensors, **out: op(*tensors, *arguments, **settings, **out)


CALLS = {
    "softmax": (given(ops.softmax, 1), X),
    "log_softmax": (given(ops.log_softmax, 2), X),
    "softmax_backward": (given(ops.softmax_backward, 2), X, X),
    "log_softmax_backward": (given(ops.log_softmax_backward, 1), X, X),
    "attention": (given(ops.attention, causal=True), HEADS, HEADS, HEADS),
    "conv": (given(ops.conv, padding=1), IMAGE, (4, 4, 3, 3)),
    "depthwise": (given(ops.conv, padding=1, groups=4), IMAGE, (4, 1, 3, 3)),
    "deconv": (given(ops.deconv, padding=1), IMAGE, (4, 4, 3, 3)),
    "concat": (given(ops.concat, axis=1), X, X),
    "shuffle": (given(ops.shuffle, 1, 4), X),
    "gather": (lambda x, **out: ops.gather(x, places(x), 1, **out), X),
    "lrn": (given(ops.lrn, **LRN), IMAGE),
    "lrn_backward": (given(ops.lrn_backward, **LRN), IMAGE, IMAGE),
    "matmul": (ops.matmul, X, X[1:]),
    "inner_product": (ops.inner_product, (20, 20), (20, 20)),
    "batch_norm": (ops.batch_norm, IMAGE, (4,), (4,)),
    "layer_norm": (ops.layer_norm, X, (20,), (20,)),
    "rms_norm": (ops.rms_norm, X, (20,)),
    "group_norm": (lambda x, *rest, **out: ops.group_norm(x, 2, *rest, **out), IMAGE, (4,), (4,)),
    "pool": (given(ops.pool, "max", 3, padding=1), IMAGE),
    "random": (lambda x, **out: ops.random(seed(), like=x, **out), X),
    "dropout": (lambda x, **out: ops.dropout(x, seed(), 0.5, **out), X),
    "reduce": (given(ops.reduce, "logsumexp", 1), X),
    "resample": (given(ops.resample, [6, 5], "linear"), IMAGE),
    "rnn": (ops.rnn, *layer(1)),
    "lstm": (ops.lstm, *layer(4), (1, 1, 3, 4)),
    "gru": (ops.gru, *layer(3)),
    "reshape": (given(ops.reshape, [-1, 40]), X),
    "transpose": (given(ops.transpose, [0, 2, 1]), X),
    "slice": (given(ops.slice, 2, 1), X),
    "broadcast": (lambda x, **out: ops.broadcast(x, [2, *x.shape], **out), X),
    "pad": (given(ops.pad, [0, 1, 0], [0, 0, 1]), X),
    "accumulate": elementwise(ops.accumulate),
    "jit": (dnnc.jit(lambda x, w: (x @ w).softmax(1).mT + x), X, X[1:]),
}
OTHERS = {name: elementwise(op) for name, op in OPS.items() if name not in {*CALLS, "iota"}}


@pytest.fixture(params=[*CALLS, *(pytest.param(name, marks=pytest.mark.every_hazard) for name in OTHERS)])
def case(request):
    return made(request.param)


def made(name):
    call, *shapes = (CALLS | OTHERS)[name]

    def run(*tensors, **out):
        found = call(*tensors, **out)
        return list(found) if isinstance(found, tuple) else [found]

    return run, [randn(*shape).abs() + 0.1 for shape in shapes]


def assert_all_close(got, expected):
    torch.testing.assert_close(got, expected, equal_nan=True, rtol=1e-4, atol=1e-5)


def test_each_input_as_each_out(case):
    assert_right_with_overlaps(*case, 0)


@pytest.mark.parametrize("shift", [4, -4])
@pytest.mark.every_hazard
def test_an_out_that_overlaps_an_input_in_part(case, shift):
    assert_right_with_overlaps(*case, shift)


def assert_right_with_overlaps(run, tensors, shift):
    expected = run(*tensors)
    for at, x in enumerate(tensors):
        for which, y in enumerate(expected):
            memory = x.new_zeros(8 + max(x.numel(), y.numel()))
            inputs, out = list(tensors), [torch.empty_like(y) for y in expected]
            inputs[at] = memory.as_strided(x.shape, x.stride(), 4).copy_(x)
            out[which] = memory.as_strided(y.shape, y.stride(), 4 + shift)
            assert_all_close(run(*inputs, out=out), expected)


def gradients(ys, leaves, cotangent=lambda y: y.new_ones(y.shape)):
    ys = [y for y in ys if y.requires_grad]
    return ys and torch.autograd.grad(ys, leaves, list(map(cotangent, ys)), materialize_grads=True)


@pytest.mark.every_hazard
def test_a_cotangent_of_stride_0(case):
    run, tensors = case
    leaves = [x.requires_grad_() for x in tensors]
    broadcast = gradients(run(*leaves), leaves, lambda y: y.new_ones(()).expand(y.shape))
    assert_all_close(broadcast, gradients(run(*leaves), leaves))


@pytest.mark.every_hazard
def test_a_change_before_the_backward_pass_is_harmless_or_refused(case):
    run, tensors = case
    leaves = [x.requires_grad_() for x in tensors]
    expected = gradients(ys := run(*leaves), leaves)
    for at in range(len(leaves) + len(ys)):
        leaves = [x.detach().clone().requires_grad_() for x in tensors]
        ys = run(*leaves)
        [*leaves, *ys][at].detach().mul_(-2)
        try:
            assert_all_close(gradients(ys, leaves), expected)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)  # noqa: PT017


def test_an_empty_batch(case):
    run, tensors = case
    is_layer = tensors[0].shape == layer(1)[0]
    dims = [1, None, None, None, 2, 2] if is_layer else [0 if x.shape == tensors[0].shape else None for x in tensors]
    leaves = [x if dim is None else x.narrow(dim, 0, 0) for x, dim in zip(tensors, dims, strict=False)]
    ys = run(*(x.requires_grad_() for x in leaves))
    assert ys[0].numel() == 0
    for found in gradients(ys[:1], leaves):
        assert_same(found, torch.zeros_like(found))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_launches_both_passes(name, monkeypatch):
    """For compute-sanitizer, like `test_forms.test_launches`."""
    monkeypatch.setattr("dnnc.runtime.launch._MOST_POOLED_BYTES", -1)
    run, tensors = made(name)
    ys = run(*(x.requires_grad_() for x in tensors))
    assert all(x.isfinite().all() for x in (*ys, *gradients(ys, tensors)))
