import pytest
import torch
from support import check, inputs_for

import dnnc

TANH = """
func @cell(%x: DT[N, 24], %h: DT[N, H], %w: DT[24, H], %r: DT[H, H]) {
  %from_x = matmul(%x, %w) : f32
  %next = matmul(%h, %r) |> add(%from_x) |> mul(0.1) |> tanh()
  return %next
}
func @main(%xs: DT[T, N, 24], %h0: DT[N, H], %w: DT[24, H], %r: DT[H, H]) {
  %ys, %h = scan(@cell, inputs = [%xs], state = [%h0], weights = [%w, %r], reverse = REVERSE)
  return %ys, %h
}
"""

GATED = """
func @cell(%h: f32[N, 8], %count: f32[N, 1], %r: f32[8, 16]) {
  %gates = matmul(%h, %r)
  %gate = slice(%gates, axis = 1, stop = 8) |> logistic()
  %next = slice(%gates, axis = 1, start = 8) |> softmax(axis = 1) |> mul(%gate)
  %more = reduce(%next, kind = sum, axes = [1]) |> add(%count)
  return %next, %more, %gate
}
func @main(%h0: f32[N, 8], %count0: f32[N, 1], %r: f32[8, 16]) {
  %start = tanh(%h0)
  %gates, %h, %count = scan(@cell, state = [%start, %count0], weights = [%r], steps = 4) |> mul(2)
  return %gates, %h, %count
}
"""


def tanh_scan(dtype="f32", reverse=False):
    return dnnc.compile(dnnc.parse(TANH.replace("DT", dtype).replace("REVERSE", str(reverse).lower())))


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-5), ("f16", 3e-3), ("bf16", 2e-2)])
@pytest.mark.parametrize(("batch", "hidden", "reverse"), [(20, 32, False), (1, 40, True)])
def test_a_tanh_cell_is_one_kernel(dtype, tolerance, batch, hidden, reverse):
    function = tanh_scan(dtype, reverse)
    tensors = inputs_for(function, T=6, N=batch, H=hidden)
    ys, last = function(*tensors)
    xs, h, w, r = (x.double() for x in tensors)
    for t in reversed(range(6)) if reverse else range(6):
        h = ((xs[t] @ w + h @ r) * 0.1).tanh()
        torch.testing.assert_close(ys[t].double(), h, rtol=0, atol=tolerance)
    assert torch.equal(last, ys[t])
    assert [kernel.config.schedule for kernel in function.kernels] == ["recurrence"]


def test_the_weights_are_loaded_ahead_of_the_time_loop():
    function = tanh_scan()
    function(*inputs_for(function, T=3, N=4, H=16))
    before, loop = function.kernels[0].source.split("for step in range(T)")
    assert (before.count("tl.load"), loop.count("tl.load"), loop.count("tl.dot")) == (3, 1, 2)


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (3, 0)])
def test_empty(steps, batch):
    function = tanh_scan()
    tensors = inputs_for(function, T=steps, N=batch, H=16)
    ys, h = function(*tensors)
    assert ys.shape == (steps, batch, 16)
    assert torch.equal(h, tensors[1])


def test_gates_reductions_and_outputs():
    check(dnnc.compile(dnnc.parse(GATED)), N=5)


def test_what_is_not_there_yet_is_refused():
    function = tanh_scan()
    with pytest.raises(dnnc.Error, match="must fit in one block"):
        function(*inputs_for(function, T=2, N=2, H=512))
    with pytest.raises(dnnc.Error, match="no gradient"):
        function(*(x.requires_grad_() for x in inputs_for(function, T=2, N=2, H=16)))
    cell = dnnc.compile(function.function.module["cell"])
    with pytest.raises(dnnc.Error, match="only in a scan"):
        cell(*inputs_for(cell, N=2, H=16))
