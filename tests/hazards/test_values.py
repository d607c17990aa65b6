"""Inputs on which similar libraries have gone wrong, with the right answers, through each front end."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from frontends.onnx_support import call, loaded, model, saved
from hazards.forms import FORMS
from runtime import test_stages
from support import DEVICE, INF, NAN, assert_same, inputs_for, tensor

import dnnc
from dnnc import ops

JUST_OVER_1 = 1 + 2**-12
LRN_OF_ONNX = "y = LRN<size = 2, alpha = 2.0, beta = 1.0, bias = 1.0>(x)"
CHANNELS = [[[1], [2], [3], [4]]]


def assert_near(got, expected):
    got = torch.as_tensor(got).cpu().double().flatten()
    torch.testing.assert_close(got, torch.tensor(expected).double(), rtol=3e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: x.softmax(0), [-INF] * 3, [NAN] * 3),
        (lambda x: x.log_softmax(0), [-INF] * 3, [NAN] * 3),
        (lambda x: x.logsumexp(0), [-INF] * 3, [-INF]),
        (lambda x: x.log_softmax(0), [-1e7] * 3, [-math.log(3)] * 3),
        (lambda x: F.cross_entropy(x, x[:, 0].long() * 0), [[-1e7] * 3], [math.log(3)]),
        (lambda x: F.layer_norm(x, [2], eps=0), [1e7, 1e7 + 2], [-1, 1]),
        (lambda x: torch.stack([x.clamp(0, 1), x.clamp_min(1), x.relu()]), [NAN], [NAN] * 3),
        (lambda x: torch.stack([F.hardtanh(x), F.hardsigmoid(x), F.leaky_relu(x)]), [NAN], [NAN] * 3),
        (lambda x: torch.stack([x.max(), x.amin(), x.max(0)[0], x.norm(INF)]), [6, NAN, 8], [NAN] * 4),
        (lambda x: F.max_pool1d(x, 3), [[6, NAN, 8]], [NAN]),
        (lambda x: torch.stack([x.sum(1), x.prod(1), x.mean(1)]), [[], []], [0, 0, 1, 1, NAN, NAN]),
        (lambda x: F.local_response_norm(x, 2, 2, 1, 1), CHANNELS, [1 / 2, 1 / 3, 3 / 14, 2 / 13]),
        (lambda x: ops.lrn(x, 2, 2, 1, 1), CHANNELS, [1 / 2, 2 / 5, 3 / 10, 4 / 17]),
        (lambda x: x[:1] @ x[1:], [[JUST_OVER_1], [1]], [JUST_OVER_1]),
        (lambda x: F.conv1d(x[:1], x[1:]), [[[JUST_OVER_1]], [[1]]], [JUST_OVER_1]),
        (lambda x: F.conv_transpose1d(x[:1], x[1:]), [[[JUST_OVER_1]], [[1]]], [JUST_OVER_1]),
        (lambda x: F.scaled_dot_product_attention(x, x, x), [[[JUST_OVER_1]] * 2], [JUST_OVER_1] * 2),
    ],
)
def test_jit(function, x, expected):
    jitted = dnnc.jit(function)
    assert_near(jitted(tensor(x)), expected)
    assert not any("tf32" in kernel.source for kernel in jitted.kernels)


def quantized(scale):
    return f"s = Constant<value = float {{{scale}}}>() z = Constant<value = int8 {{0}}>() q = QuantizeLinear(x, s, z)"


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("y = Softmax(x)", [-INF] * 3, [NAN] * 3),
        ("y = LogSoftmax(x)", [-1e7] * 3, [-math.log(3)] * 3),
        ("y = ReduceLogSumExp(x)", [-INF] * 3, [-INF]),
        ("y = Relu(x)", [NAN], [NAN]),
        ("one = Constant<value = float {1}>() a = Max(x, one) b = Min(one, a) y = Clip(b, one)", [NAN], [NAN]),
        ("y = ReduceMax(x)", [NAN, 6, 8], [NAN]),
        ("y = GlobalMaxPool(x)", [[[6, NAN, 8]]], [NAN]),
        ("y = ReduceSum(x)", [[], []], [0]),
        ("y = ReduceProd(x)", [[], []], [1]),
        ("y = ReduceMax(x)", [[], []], [-INF]),
        (LRN_OF_ONNX, CHANNELS, [1 / 6, 1 / 7, 3 / 26, 4 / 17]),
        (quantized(1) + " y = Cast<to = 1>(q)", [0.5, 1.5, 2.5, 2.75, -2.75], [0, 2, 2, 3, -3]),
        (quantized(0.001) + " y = Cast<to = 1>(q)", [3e38, -3e38], [127, -128]),
        ("one = Sign(x) y = MatMul(x, one)", [[JUST_OVER_1]], [JUST_OVER_1]),
        ("one = Sign(x) y = Conv(x, one)", [[[JUST_OVER_1]]], [JUST_OVER_1]),
    ],
)
def test_onnx(body, x, expected, tmp_path):
    x = np.array(x, np.float32)
    proto = model(f"(float{list(x.shape)} x) => (float[{', '.join('?' * x.ndim)}] y) {{{body}}}")
    assert_near(*call(loaded(saved(tmp_path, proto)), x), expected)


@pytest.mark.parametrize(("before_reset", "expected"), [(0, math.tanh(1) / 2), (1, math.tanh(0.5) / 2)])
def test_gru_variants_in_onnx(before_reset, expected, tmp_path):
    body = f"y = GRU<hidden_size = 1, linear_before_reset = {before_reset}>(x, w, w, b)"
    weights = {"w": np.zeros((1, 3, 1), np.float32), "b": np.eye(6, dtype=np.float32)[5:]}
    proto = model(f"(float[1, 1, 1] x) => (float[1, 1, 1, 1] y) {{{body}}}", **weights)
    assert_near(*call(loaded(saved(tmp_path, proto)), np.zeros((1, 1, 1), np.float32)), [expected])


def test_nn_stacks_directions_as_pytorch_does():
    layer = dnnc.nn.RNN(1, 1, 2, nonlinearity="relu", bias=False, bidirectional=True, device=DEVICE)
    for weight in layer.parameters():
        torch.nn.init.ones_(weight)
    with dnnc.interpret():
        assert_same(layer(tensor([[1], [2]]))[0], [[4, 9], [9, 5]])


@pytest.mark.parametrize("name", [name for name, form in FORMS.items() if "%y = softmax" in form.text])
def test_masked_rows_masked_pieces_and_large_offsets(name, choose):
    taken, function = FORMS[name].forced(choose), FORMS[name].compiled()
    (x,) = inputs_for(function, B=3)
    axis = int(function.text.partition("axis = ")[2][0])
    rows = x.movedim(axis, -1)
    rows[0], rows[1], rows[2] = -INF, -INF, -6e4
    rows[1, ..., -2:] = 0
    torch.testing.assert_close(function.run([x])[0], x.float().softmax(axis).half(), equal_nan=True)
    assert taken


@pytest.mark.parametrize("name", ["blend", "blend capped", "blend split"])
def test_keys_whose_scores_are_minus_infinity(name, choose):
    taken, function = FORMS[name].forced(choose), FORMS[name].compiled()
    q, k, v = inputs_for(function, B=2)
    q[..., 0], k[0, ..., 0], k[1, :, :-2, 0] = 1, -INF, -INF
    y = function(q, k, v)
    assert y[0].isnan().all()
    last = F.scaled_dot_product_attention(*(x.double() for x in (q[1, :, -1:], k[1, :, -2:], v[1, :, -2:])))
    torch.testing.assert_close(y[1, :, -1:].double(), last, rtol=4e-3, atol=4e-3)
    assert taken


@pytest.mark.parametrize(
    ("parameters", "body"),
    [
        ("%x: f16[B, 16, T]{nwc}, %w: f16[16, 16, 3]", "conv(%x, %w, padding = [1])"),
        ("%x: f16[B, 16, T]{nwc}", "pool(%x, kind = max, kernel = [3], padding = [1])"),
        ("%x: f16[B, 16, T]", "group_norm(%x, groups = 4)"),
        ("%x: f16[T, 64], %i: u8[B, 1]", "gather(%x, %i, axis = 0)"),
        ("%x: f16[B, 1, T, 16]", "attention(%x, %x, %x, causal = true)"),
    ],
)
@pytest.mark.every_hazard
def test_sizes_up_to_200_make_at_most_six_of_a_kernel(parameters, body, monkeypatch):
    monkeypatch.setitem(test_stages.PROGRAMS, "own", (parameters, f"%y = {body}"))
    test_stages.test_batch_and_time_up_to_200_make_at_most_six_of_a_kernel("own", is_shuffled=True)
