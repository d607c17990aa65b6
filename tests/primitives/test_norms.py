from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, assert_matches, assert_same, check, compiled, randn, tensor

import dnnc
from dnnc import ops

NORMS = {
    "batch": (ops.batch_norm, lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True), 1),
    "layer": (ops.layer_norm, lambda x, *affine: F.layer_norm(x, x.shape[-1:], *affine), -1),
    "group": (lambda x, *affine: ops.group_norm(x, 2, *affine), lambda x, *affine: F.group_norm(x, 2, *affine), 1),
    "rms": (lambda x, w, _: [ops.rms_norm(x, w)], lambda x, w, _: F.rms_norm(x, x.shape[-1:], w, 1e-5), -1),
}
"""Ours, PyTorch's, and the dim of the scale and the shift."""


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("shape", [(7, 10), (1, 4, 33), (3, 6, 4, 5), (2, 2, 3, 2, 7)])
def test_against_pytorch(name, shape):
    ours, theirs, dim = NORMS[name]
    x = randn(*shape).to(memory_format=torch.channels_last if len(shape) == 4 else torch.contiguous_format)
    assert_matches(lambda x, w: ours(x, *w)[0], lambda x, w: theirs(x, *w), x, randn(2, shape[dim]), atol=1e-5)


@pytest.mark.parametrize(("name", "rows"), [("batch", lambda x: x.movedim(1, 0).flatten(1)), ("layer", lambda x: x)])
@pytest.mark.parametrize("which", [1, 2])
def test_statistics_have_gradients(name, rows, which):
    theirs = [torch.mean, partial(torch.var, correction=0)][which - 1]
    assert_matches(lambda x: NORMS[name][0](x)[which], lambda x: theirs(rows(x), -1), randn(3, 4, 5))


def test_given_statistics():
    def theirs(x, scale, shift, mean, variance):
        return (x - mean) / (variance + 0.1).sqrt() * scale + shift

    tensors = randn(5, 3), randn(3), randn(3), randn(3), randn(3).abs()
    assert_matches(lambda *tensors: ops.batch_norm(*tensors, eps=0.1)[0], theirs, *tensors)


@pytest.mark.parametrize(("name", "dims"), [("batch", (0, 2)), ("layer", 2), ("group", 2)])
def test_a_variance_far_from_zero(name, dims):
    x = randn(3, 2, 500) + 1000
    torch.testing.assert_close(NORMS[name][0](x)[2], x.double().var(dims, correction=0).float(), rtol=1e-3, atol=0)


def test_rows_that_are_constant_or_not_finite():
    x = tensor([[3, 3], [1, NAN], [1, INF], [0, 2]])
    assert_same(ops.layer_norm(x, eps=3)[0], [[0, 0], [NAN, NAN], [NAN, NAN], [-0.5, 0.5]])


@pytest.mark.parametrize("op", ["batch_norm(%x)", "layer_norm(%x)", "group_norm(%x, groups = 5)"])
@pytest.mark.parametrize(
    ("x", "result", "batch"),
    [
        ("f16[N, 10, 3, 8]{nhwc}", "f16", 2),
        ("bf16[N, 10, 3, 4]{nChw8c}", "{nChw8c}", 3),
        ("s8[N, 10, 6]", "f8_e4m3", 1),
        ("f32[N, 10, 6]", "f32", 0),
    ],
)
def test_types_and_layouts(op, x, result, batch):
    function = compiled(f"%x: {x}", f"%y, %mean, %variance = {op} : {result}", "%y, %mean, %variance")
    assert [statistic.dtype for statistic in check(function, N=batch)[1:]] == [torch.float] * 2


def test_in_place():
    x = randn(5, 40)
    expected = ops.rms_norm(x)
    assert ops.rms_norm(x, out=x) is x
    torch.testing.assert_close(x, expected)


@pytest.mark.parametrize("name", ["layer", "group", "rms"])
def test_of_a_cells_state(name):
    ours, theirs, _ = NORMS[name]

    class Cell(torch.nn.Module):
        def forward(self, x, h):
            return ours(x + h, None, None)[0]

    def loop(xs, h):
        return torch.stack([h := theirs(x + h, None, None) for x in xs])

    with dnnc.interpret():
        assert_matches(lambda *args: dnnc.nn.Recurrent(Cell())(*args)[0], loop, randn(3, 2, 16), randn(2, 16))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.batch_norm(x, mean=x[0]), "both of mean and variance"),
        (lambda x: ops.batch_norm(x[0]), r"\[N, C, ...\]"),
        (lambda x: ops.layer_norm(x, scale=x), "scale must have the shape"),
        (lambda x: ops.rms_norm(x[0, 0]), "no last dim"),
        (lambda x: ops.group_norm(x, 4), "6 channels cannot be cut into 4"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(dnnc.Error, match=message):
        call(randn(2, 6))
