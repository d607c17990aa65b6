"""A layer's kernels must be no worse between other layers than alone."""

import re

import pytest
from support import assert_matches, check, compiled, inputs_for

from dnnc.ir.maps import is_draw
from dnnc.passes.differentiate import Derivative
from dnnc.passes.expand import expand
from dnnc.runtime.evaluator import evaluate
from dnnc.runtime.executable import Executable

ATTENTION = (
    "%x: f32[2, 16, 32], %wq: f32[32, 32], %wk: f32[32, 32], %wv: f32[32, 32], %wo: f32[32, 32]",
    """%q = matmul(%x, %wq) |> mul(0.1) |> reshape(shape = [2, 16, 2, 16]) |> transpose(order = [0, 2, 1, 3])
    %v = matmul(%x, %wv) |> mul(0.1)
    %k = matmul({}, %wk) |> mul(0.1) |> save()
    %keys = reshape(%k, shape = [2, 16, 2, 16]) |> transpose(order = [0, 2, 1, 3])
    %values = save(%v) |> reshape(shape = [2, 16, 2, 16]) |> transpose(order = [0, 2, 1, 3])
    %mixed = attention(%q, %keys, %values) |> transpose(order = [0, 2, 1, 3]) |> reshape(shape = [2, 16, 32])
    %y = matmul(%mixed, %wo)""",
)
RESIDUALS = (
    "%x: f32[24, 32], %w: f32[32, 32], %bias: f32[32], %scale: f32[32], %shift: f32[32], %seed: s64[]",
    """%h = matmul(%x, %w) |> add(%bias)
    %sum = dropout(%h, %seed, p = 0.25) |> add(%x) |> save()
    %y = layer_norm(%sum, scale = %scale, shift = %shift)""",
)


def groups_of_both_passes(function):
    graph = expand(function.function, {})
    wanted = [at for at, x in enumerate(graph.inputs) if x.dtype.is_float]
    derivative = Derivative(graph, wanted)
    return Executable(derivative.forward).groups, Executable(derivative.backward((0,), [None] * len(wanted))).groups


def assert_gradients_are_right(function):
    graph = expand(function.function, {})
    assert_matches(function, lambda *xs: evaluate(graph, xs, {})[0], *inputs_for(function), rtol=1e-4, atol=1e-4)


def draws(group):
    return any(map(is_draw, group.nodes()))


@pytest.mark.parametrize(("source_of_the_keys", "sweeps"), [("%x", 2), ("%v", 3)])
def test_the_gradients_of_keys_and_values_share_a_sweep_unless_one_needs_the_other(source_of_the_keys, sweeps):
    function = compiled(ATTENTION[0], ATTENTION[1].format(source_of_the_keys))
    assert sum(bool(group.sweep) for group in groups_of_both_passes(function)[1]) == sweeps
    assert_gradients_are_right(function)


def test_a_product_that_is_cut_into_heads_keeps_its_columns_last():
    function = compiled(
        "%x: f16[2, 16, 32], %w: f16[32, 64]",
        "%y = matmul(%x, %w) |> reshape(shape = [2, 16, 4, 16]) |> transpose(order = [0, 2, 1, 3]) |> relu()",
    )
    assert function(*inputs_for(function)).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("schedule", ["crossed", "cut"])
def test_dropout_and_the_residual_join_the_norm_in_both_passes(schedule, choose):
    function = compiled(*RESIDUALS)
    forward, backward = groups_of_both_passes(function)
    assert [(bool(group.matrix), draws(group)) for group in forward] == [(True, False), (False, True)]
    (norm,) = (group for group in backward if not group.matrix)
    assert draws(norm)
    assert len(norm.guest.writes) == 3
    choose(lambda legal: next((x for x in legal if x.schedule == schedule and not getattr(x, "at", 0)), legal[0]), True)
    assert_gradients_are_right(function)


def test_attention_ends_ahead_of_a_dropout():
    function = compiled("%x: f32[1, 2, 9, 16], %seed: s64[]", "%y = attention(%x, %x, %x) |> dropout(%seed, p = 0.5)")
    assert [draws(group) for group in groups_of_both_passes(function)[0] if group.sweep] == [False]
    assert_gradients_are_right(function)


def test_a_layers_split_gradient_is_added_up_as_it_lies(choose):
    choose(lambda legal: next((x for x in legal if x.pieces > 1), legal[0]))
    function = compiled("%x: f32[300, 20], %w: f32[40, 20]", "%t = transpose(%w, order = [1, 0]) %y = matmul(%x, %t)")
    assert_matches(function, lambda x, w: x @ w.T, *inputs_for(function), atol=1e-4)


@pytest.mark.parametrize("pieces", [1, 2])
@pytest.mark.parametrize(
    ("ending", "totals"),
    [
        ("%y = add(%a, %c) |> add(%b)", 1),
        ("%y = add(%a, %b) |> mul(%c)", 3),
        ("%y = add(%a, %b) |> add(%c) |> add(%a)", 3),
    ],
)
def test_products_that_are_only_added_share_a_total(ending, totals, pieces, choose):
    choose(lambda legal: next(x for x in legal if x.pieces == pieces))
    function = compiled(
        "%p: f16[2, 9, 256], %q: f16[2, 9, 40], %u: f16[256, 24], %v: f16[40, 24], %w: f16[256, 24]",
        f"%a = matmul(%p, %u) : f32  %b = matmul(%q, %v) : f32  %c = matmul(%p, %w) : f32  {ending}",
    )
    check(function)
    assert len(re.findall(r"tl.full\(\[\d+, \d+\], 0.0", function.kernels[0].source)) == totals


@pytest.mark.parametrize(("batch", "is_apart"), [(2, False), (128, True)])
def test_a_pools_gradient_is_not_computed_in_both_passes_of_a_norms(batch, is_apart):
    function = compiled(
        f"%x: f16[{batch}, 8, 32, 32]{{nhwc}}",
        "%n = batch_norm(%x)  %y = pool(%n, kind = max, kernel = 3, stride = 2, padding = 1)",
    )
    assert any(group.windows and group.spaces for group in groups_of_both_passes(function)[1]) != is_apart
