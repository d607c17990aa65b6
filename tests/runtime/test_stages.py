"""Sizes that keep changing share a few kernels, and cuts give the results of the fused kernel."""

import collections
import itertools
import random

import pytest
import torch
from support import check, compiled, inputs_for, randn

import dnnc
from dnnc.ir.expr import Symbol
from dnnc.lowering.schedules import ranked_configs
from dnnc.lowering.target import Target
from dnnc.passes.expand import expand
from dnnc.runtime.executable import Executable
from dnnc.tuning import session, store

WEIGHTS = "f16[1, 1, 64, 4, 64]"
PROGRAMS = {
    "softmax": ("%x: f16[T, B, 64]", "%y = softmax(%x, axis = 2)"),
    "softmax over time": ("%x: f32[B, T]", "%y = softmax(%x, axis = 1)"),
    "mean over time": ("%x: f16[T, B, 64]", "%y = reduce(%x, kind = mean, axes = [0])"),
    "sum over both": ("%x: f16[T, B, 64]", "%y = reduce(%x, kind = sum, axes = [0, 1])"),
    "matmul": ("%x: f16[T, B, 64], %w: f16[64, 512]", "%y = matmul(%x, %w)"),
    "lstm": (f"%x: f16[T, B, 64], %w: {WEIGHTS}", "%z = mul(%w, 0.1)  %y = lstm(%x, %z, %z)"),
}
SIZES = [1, 2, 3, 7, 12, 30, 50, 70, 100, 136, 200]


def planner(name):
    graph = expand(compiled(*PROGRAMS[name]).function, {})
    executable = Executable(graph)

    def plan(steps, batch, device="meta"):
        sizes = {Symbol("T"): steps, Symbol("B"): batch}
        shapes = ([n if isinstance(n, int) else sizes[Symbol(str(n))] for n in x.shape] for x in graph.inputs)
        tensors = [torch.empty(shape, dtype=torch.half, device="meta") for shape in shapes]
        return executable.plan(tensors, (), sizes, Target(), session.chooser, torch.device(device))

    return plan


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_batch_and_time_up_to_200_make_at_most_six_of_a_kernel(name, is_shuffled):
    plan, pairs = planner(name), list(itertools.product(SIZES, SIZES))
    if is_shuffled:
        random.Random(0).shuffle(pairs)
    kernels = {launch.kernel for pair in pairs for launch in plan(*pair).launches}
    assert max(collections.Counter(kernel.name for kernel in kernels).values()) <= 6


@pytest.mark.parametrize("name", PROGRAMS)
def test_general_kernels_are_right(name):
    function = compiled(*PROGRAMS[name])
    for steps, batch in [(2, 1), (3, 6), (2, 40), (1, 1), (5, 3), (70, 2), (2, 19)]:
        check(function, T=steps, B=batch)


def recurrence(plan):
    return next(stage for stage in plan.stages if stage.region.recurrence)


def test_the_first_two_batches_keep_their_own_kernels_at_any_length():
    plan = planner("lstm")
    own = {batch: recurrence(plan(10, batch)).launches[0].kernel for batch in (1, 1000, 200)}
    for steps, batch in itertools.product((3, 150, 900), own):
        assert recurrence(plan(steps, batch)).launches[0].kernel == own[batch]
    ceilings = [recurrence(plan(10, batch)).region.ceilings[Symbol("B")] for batch in (200, 136)]
    assert ceilings == [224, 256]


def test_a_winner_goes_before_a_general_kernel():
    plan, (tuned,) = planner("matmul"), planner("matmul")(3, 9).stages
    store.save(tuned.region, winner := ranked_configs(tuned.region)[20], 1.0)
    for steps in (1, 8, 100):
        plan(steps, 200)
    assert plan(3, 9).stages[0].config == winner


@pytest.mark.parametrize(
    ("parameters", "body"),
    [
        ("%x: f16[B, 40], %w: f16[40, 24]", "%z = gelu_erf(%x)  %y = matmul(%z, %w) |> add(1) |> tanh()"),
        ("%x: f32[B, 7, 5, 5]", "%z = mish(%x)  %y = lrn(%z, size = 3, alpha = 0.1, beta = 0.75, k = 2)"),
    ],
)
@pytest.mark.parametrize("which", [0, 1])
def test_a_cut_makes_two_kernels_of_one(parameters, body, which, choose):
    cuts = iter([which])
    choose(lambda legal: next(([x for x in legal if x.schedule == "cut"][n] for n in cuts), legal[0]), with_cuts=True)
    check(function := compiled(parameters, body), B=9)
    assert len(function.kernels) == 2


def test_layers_that_are_alike_share_their_kernels():
    layer = dnnc.nn.LSTM(16, 16, 4).to(randn(1).device)
    with dnnc.interpret(), torch.no_grad():
        layer(randn(3, 2, 16))
    kernels = dnnc.nn.layers._compiled_stack.kernels
    assert len({kernel.name for kernel in kernels}) == len(set(kernels)) < len(kernels) - 2
    assert all(kernel.name.startswith("lstm_") for kernel in kernels)


CELL = """
func @cell(%x: f16[N, 32], %h: f16[N, 32], %c: f32[N, 32], %w: f16[32, 32]) {
  %c1 = matmul(%h, %w) |> add(%x) |> add(%c) : f32
  %h1 = tanh(%c1) : f16
  return %h1, %c1
}
func @main(%x: f16[T, N, 32], %h: f16[N, 32], %c: f32[N, 32], %w: f16[32, 32]) {
  %y, %h1, %c1 = scan(@cell, inputs = [%x], state = [%h, %c], weights = [WEIGHTS])
  return %y, %h1, %c1
}
"""


@pytest.mark.parametrize(("weights", "copies"), [("%w", 0), ("%h", 1)])
def test_a_state_is_replaced_in_place_unless_it_is_read_elsewhere(weights, copies, monkeypatch):
    function, copied = dnnc.compile(dnnc.parse(CELL.replace("WEIGHTS", weights).replace("N", "32"))), []
    monkeypatch.setattr("dnnc.runtime.transfer.copy", lambda *pair: copied.append(pair) or pair[0].copy_(pair[1]))
    x, h, c, w = inputs_for(function, T=3)
    expected = function(x, h, c, w)
    results = function(x, h, c, w, out=(None, h, c))
    assert (results[1] is h, results[2] is c, len(copied)) == (True, True, copies)
    assert all(map(torch.equal, results, expected))
