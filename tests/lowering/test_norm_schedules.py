"""The forms that norms take, forward and backward: joined siblings, crossed sums, and rows in phases."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, randn

from dnnc import ops
from dnnc.lowering.schedules.phased import Phased


def form(config):
    if isinstance(config, Phased):
        return f"{config.schedule} {'lagged' if config.lag else 'phased'}"
    return config.schedule


def layer_norm(width):
    return lambda *given: ops.layer_norm(*given)[0], lambda x, *given: F.layer_norm(x, [width], *given)


def group_norm(groups):
    return lambda x, *given: ops.group_norm(x, groups, *given)[0], lambda x, *given: F.group_norm(x, groups, *given)


def rms_norm(width):
    return lambda x, scale, _: ops.rms_norm(x, scale) + _, lambda x, scale, _: F.rms_norm(x, [width], scale, 1e-5) + _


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
