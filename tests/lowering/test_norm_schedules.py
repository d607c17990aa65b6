"""The forms that norms take, forward and backward: joined siblings, crossed sums, and rows in phases."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, check, compiled, randn

import dnnc
from dnnc import ops
from dnnc.lowering.region import Region
from dnnc.lowering.schedules.phased import Phased
from dnnc.lowering.target import Target
from dnnc.runtime import stages


def form(config):
    if isinstance(config, Phased):
        return f"{config.schedule} {'lagged' if config.lag else 'phased'}"
    return config.schedule + (" split" if config.pieces > 1 and config.schedule != "crossed" else "")


def layer_norm(width):
    return lambda *given: ops.layer_norm(*given)[0], lambda x, *given: F.layer_norm(x, [width], *given)


def group_norm(groups):
    return lambda x, *given: ops.group_norm(x, groups, *given)[0], lambda x, *given: F.group_norm(x, groups, *given)


def rms_norm(width):
    def theirs(x, scale, shift):
        return F.rms_norm(x, [width], scale, 1e-5) + shift

    return lambda x, scale, shift: ops.rms_norm(x, scale) + shift, theirs


BATCH_NORM = lambda *given: ops.batch_norm(*given)[0], lambda x, *given: F.batch_norm(x, None, None, *given, True)

CASES = [
    ("crossed", layer_norm(96), (3, 7, 96), -1, False),
    ("crossed", layer_norm(33), (33, 33), -1, False),
    ("crossed", layer_norm(1031), (5, 1031), -1, False),
    ("crossed", rms_norm(256), (2, 19, 256), -1, False),
    ("cut", layer_norm(40), (9, 40), -1, False),
    ("cut", group_norm(2), (3, 6, 5, 7), 1, True),
    ("column phased", BATCH_NORM, (3, 24, 19, 21), 1, True),
    ("column phased", BATCH_NORM, (5, 7, 3, 5), 1, False),
    ("column phased", group_norm(4), (3, 40, 9, 31), 1, True),
    ("column phased", group_norm(3), (2, 9, 37), 1, True),
    ("column lagged", BATCH_NORM, (2, 136, 9, 15), 1, True),
    ("column lagged", group_norm(4), (5, 48, 7, 23), 1, True),
    ("row phased", group_norm(2), (3, 6, 23, 47), 1, False),
    ("row lagged", group_norm(2), (3, 10, 40, 56), 1, False),
]


@pytest.fixture
def force(choose):
    """Takes a form wherever it is legal, and gives the configs that were taken. Few blocks make the loops real."""

    def install(name, draw):
        taken = []

        def pick(legal):
            own = [config for config in legal if form(config) == name][: None if draw else 1]
            if not own:
                return legal[0]
            config = random.Random(draw).choice(own)
            taken.append(replace(config, lag=min(config.lag, 2), pieces=min(config.pieces, 3)))
            return taken[-1]

        choose(pick, with_cuts=True)
        return taken

    return install


def inputs(shape, dim, is_channels_last):
    x = randn(*shape)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else x
    return x, randn(shape[dim]), randn(shape[dim])


@pytest.mark.parametrize(("name", "pair", "shape", "dim", "is_channels_last"), CASES)
@pytest.mark.parametrize("draw", range(3))
def test_matches_pytorch_with_gradients(name, pair, shape, dim, is_channels_last, draw, force):
    taken = force(name, draw)
    assert_matches(*pair, *inputs(shape, dim, is_channels_last), atol=2e-5)
    assert taken


@pytest.fixture
def lowered(monkeypatch):
    """Each region with its config, forward and backward."""
    found, lower = [], stages.lower

    def recording(region, config, *others):
        found.append((region, config))
        return lower(region, config, *others)

    monkeypatch.setattr(stages, "lower", recording)
    return found


def with_gradients(function, *tensors):
    leaves = [x.clone().requires_grad_() for x in tensors]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, y.detach().cos())


FIRST_OF_EACH = list({case[0]: case for case in reversed(CASES) if case[0] != "cut"}.values())


@pytest.mark.parametrize(("name", "pair", "shape", "dim", "is_channels_last"), FIRST_OF_EACH)
def test_repeats_its_bits_and_compiles(name, pair, shape, dim, is_channels_last, force, lowered):
    force(name, 0)
    tensors = [x.half() for x in inputs(shape, dim, is_channels_last)]
    assert all(map(torch.equal, with_gradients(pair[0], *tensors), with_gradients(pair[0], *tensors)))
    own = [(region, config) for region, config in lowered if form(config) == name]
    assert own
    for (region, config), capability in itertools.product(own, (80, 90)):
        there = Region(region.name, region.group, region.buffers, region.buckets, Target(capability=capability))
        for launch in stages.lower(there, config):
            assert f".target sm_{capability}" in launch.kernel.compile().asm["ptx"]


@pytest.mark.parametrize("name", ["row", "row split", "column phased", "column lagged"])
def test_a_variance_is_accurate_far_from_zero(name, force):
    taken = force(name, 1)
    x = inputs((5, 48, 11, 21), 1, "column" in name)[0] + 1000
    variance = ops.group_norm(x, 4)[2]
    torch.testing.assert_close(variance.double(), x.double().reshape(5, 4, -1).var(2, correction=0), rtol=1e-4, atol=0)
    assert taken


@pytest.mark.parametrize("name", ["column phased", "column lagged"])
@pytest.mark.parametrize("batch", [5, 7, 8])
def test_a_named_batch(name, batch, force):
    taken = force(name, 0)
    body = "%y, %mean, %variance = group_norm(%x, 4, %scale)"
    check(compiled("%x: f16[N, 96, 9, 13]{nhwc}, %scale: f32[96]", body, "%y, %mean, %variance"), N=batch)
    assert taken


@pytest.mark.parametrize("kind", ["softmax(%x, axis = 1)", "log_softmax(%x, axis = 1)"])
def test_phases_serve_other_monoids(kind, force):
    taken = force("column phased", 1)
    check(compiled("%x: bf16[B, 700, 19]", f"%y = {kind}"), B=2)
    assert taken


@pytest.mark.parametrize(("name", "layout"), [("row", "ncw"), ("row split", "ncw"), ("column split", "nwc")])
@pytest.mark.parametrize("draw", range(2))
def test_a_pointwise_result_is_written_as_it_is_summed(name, layout, draw, force):
    taken = force(name, draw)
    body = "%y = mul(%x, %dy) %z = relu(%y) : f32 %total = reduce(%z, kind = sum, axes = [0, 2]) %w = abs(%y)"
    tensor = f"f16[N, 12, 1031]{{{layout}}}"
    function = compiled(f"%x: {tensor}, %dy: {tensor}", body, "%w, %total")
    check(function, N=3)
    assert taken
    assert sum("dy_ptr" in kernel.source for kernel in function.kernels) == 1


def test_a_bias_gradient_shares_the_pass_that_rectifies(lowered):
    x, w, bias = randn(2, 16, 5, 6), randn(24, 16, 1, 1), randn(24, 1, 1)
    assert_matches(
        dnnc.jit(lambda x, w, bias: ops.relu(ops.conv(x, w) + bias)),
        lambda x, w, bias: F.relu(F.conv2d(x, w) + bias),
        *(x, w, bias),
        atol=2e-5,
    )
    assert "pointwise" not in {config.schedule for _, config in lowered}


def test_a_sum_that_needs_its_sibling_whole_stays_apart():
    body = """%y = softmax(%x, axis = 1) %top = reduce(%y, kind = max, axes = [0, 1])
      %z = mul(%x, %top) %total = reduce(%z, kind = sum, axes = [0])"""
    function = compiled("%x: f32[N, 40]", body, "%y, %total")
    check(function, N=9)
    assert "crossed" not in {kernel.config.schedule for kernel in function.kernels}


def test_a_tile_within_one_channel_loads_its_scale_once(choose):
    choose(lambda legal: next(x for x in legal if x.lanes == (1, 4096) and x.lag))
    function = compiled("%x: f16[1, 4, 64, 64], %scale: f32[4]", "%y = group_norm(%x, groups = 2, scale = %scale)")
    check(function)
    assert "tensor<4096x!tt.ptr<f32>" not in function.kernels[0].compile().asm["ttir"]
