"""Tensors of more than 2^32 elements, and persistent kernels that compete for the GPU."""

import math

import pytest
import torch
from hazards.forms import FORMS, Form, assert_planned_wide, reducing
from support import DEVICE, inputs_for, program, randn

import dnnc

ELEMENTS = 2**32 + 2**24
PIECE = 2**26
LAUNCHES = 10_000


def huge(op, inner, axis, schedule, is_it=lambda config: True):
    body = {
        "softmax": f"softmax(%x, axis = {axis})",
        "sum": f"reduce(%x, kind = sum, axes = [{axis}]) : f32",
        "reorder": f"reorder(%x) : f16{{{'ab' if axis else 'ba'}}}",
    }[op]
    return op, inner, axis, Form(schedule, program(f"%x: bf16[B, {inner}]", f"%y = {body}"), is_it)


HUGE = {
    "softmax staged": huge("softmax", 49, 1, "staged"),
    **{
        f"softmax row {kind}": huge("softmax", 8203, 1, "row", reducing(8203, kind))
        for kind in ("resident", "looped", "lagged")
    },
    "softmax of one row": huge("softmax", 1, 0, "row", reducing(math.inf, "split")),
    "softmax column split": huge("softmax", 200, 0, "column", reducing(math.inf, "split")),
    "softmax column phased": huge("softmax", 200, 0, "column", reducing(math.inf, "phased")),
    "sum of rows": huge("sum", 1031, 1, "row"),
    "sum of one row": huge("sum", 1, 0, "row", reducing(math.inf, "split")),
    "sum of columns": huge("sum", 200, 0, "column", reducing(math.inf, "split")),
    "reorder": huge("reorder", 1031, 1, "pointwise"),
    "reorder tiled": huge("reorder", 1031, 0, "pointwise", lambda config: len(config.lanes) == 3),
}


@pytest.mark.parametrize("name", HUGE)
@pytest.mark.every_hazard
def test_more_than_four_billion_elements_get_wide_indices(name, choose, monkeypatch):
    _, inner, _, form = HUGE[name]
    taken = form.forced(choose)
    assert_planned_wide(monkeypatch, form.compiled(), ELEMENTS // inner)
    assert taken


def assert_right_in_pieces(op, axis, x, y):
    """PyTorch's reference sees a piece at a time, so it needs neither much memory nor wide indices."""
    rows = PIECE // x.shape[1]
    combine = torch.sum if op == "sum" else torch.logsumexp
    totals = torch.cat([combine(piece.double(), axis, True) for piece in x.split(rows)])
    totals = totals if axis else combine(totals, 0, True)
    if op == "sum":
        torch.testing.assert_close(y.double(), totals, rtol=0, atol=1e-4 * x.shape[axis] ** 0.5)
        return
    for start in range(0, len(x), rows):
        piece, total = x[start : start + rows], totals[start : start + rows] if axis else totals
        expected = piece.half() if op == "reorder" else (piece.double() - total).exp()
        assert torch.isclose(y[start : start + rows].double(), expected.double(), rtol=1e-2, atol=0).all()


@pytest.mark.gpu
def test_more_than_four_billion_elements(choose):
    """One test, so that only one process at a time holds 17 GB."""
    memory = torch.empty(ELEMENTS, dtype=torch.bfloat16, device=DEVICE)
    for piece in memory.split(PIECE):
        piece.normal_()
    for name, (op, inner, axis, form) in HUGE.items():
        print(name)
        taken, x = form.forced(choose), memory[: ELEMENTS // inner * inner].view(-1, inner)
        assert_right_in_pieces(op, axis, x, form.compiled()(x))
        assert taken


def assert_bit_equal_on_two_streams_beside_a_product(call, inputs, size=8192):
    gpu, matrix = torch.get_device_module(DEVICE), randn(size, size, dtype=torch.bfloat16)
    expected, wrong = list(map(call, inputs)), [torch.zeros((), dtype=torch.long, device=DEVICE) for _ in inputs]
    *streams, third = (gpu.Stream() for _ in range(3))
    gpu.synchronize()
    for launch in range(LAUNCHES):
        if launch % 20 == 0:
            with gpu.stream(third):
                matrix @ matrix
        with gpu.stream(streams[own := launch % 2]):
            wrong[own] += (call(inputs[own]) != expected[own]).sum()
    gpu.synchronize()
    assert list(map(int, wrong)) == [0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["recurrence cluster", "recurrence relay split", "recurrence tiled team", "parallel scan", "row lagged"]
)
def test_persistent_forms_on_two_streams(name, choose):
    taken, function = FORMS[name].forced(choose), FORMS[name].compiled()
    inputs = [inputs_for(function, seed, B=50) for seed in range(2)]
    assert_bit_equal_on_two_streams_beside_a_product(lambda tensors: function.run(tensors)[0], inputs)
    assert taken


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "hidden"), [(64, 256), (32, 1024)])
def test_layers_that_fill_the_gpu_on_two_streams(batch, hidden):
    layer = dnnc.nn.LSTM(16, hidden, device=DEVICE, dtype=torch.half).requires_grad_(False)
    inputs = [randn(20, batch, 16, dtype=torch.half) for _ in range(2)]
    assert_bit_equal_on_two_streams_beside_a_product(lambda x: layer(x)[0], inputs)
