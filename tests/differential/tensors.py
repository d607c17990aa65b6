"""A case's tensors: ordinary and special values, at any strides and alignments."""

import math
import random

import torch

from dnnc.cli.options import fill
from dnnc.runtime.checking import random_values


def trainable(tensors):
    return [at for at, x in enumerate(tensors) if x.is_floating_point() and x.itemsize > 1]


class Tensors:
    def __init__(self, case, memory):
        self.memory, self.is_special = memory, case.is_special
        self.generator, self.choice = torch.Generator().manual_seed(case.values), random.Random(case.values).choice
        self.striding = random.Random(case.strides) if case.strides else None

    def input(self, node, shape, kind=1, order=None):
        tensor = fill(self.empty(node, shape, order, may_repeat=True), self._values(node.dtype, shape, kind))
        self.memory.freeze()
        return tensor

    def empty(self, node, shape, order=None, may_repeat=False):
        dims, rng = list(order or range(len(shape))), self.striding
        quirks = {x for x in ("order", "gaps", "step", "offset", "repeat") if rng and rng.random() < 0.2}
        if "order" in quirks:
            rng.shuffle(dims)
        strides, reach = [0] * len(shape), rng.choice([2, 3, 9]) if "step" in quirks else 1
        for dim in reversed(dims):
            if not (may_repeat and "repeat" in quirks and rng.random() < 0.5):
                strides[dim] = reach
                reach = reach * shape[dim] + (rng.choice([0, 1, 8, 16]) if "gaps" in quirks else 0)
        return self.memory.empty(shape, strides, node.dtype.storage, rng.randint(1, 3) if "offset" in quirks else 0)

    def _values(self, dtype, shape, kind):
        uniform = torch.rand(shape, generator=self.generator, dtype=torch.float64)
        if isinstance(kind, tuple):
            low, high = kind
            return low + uniform * (high - low) if dtype.is_float else (low + uniform * (high + 1 - low)).floor()
        if not dtype.is_float:
            return random_values(dtype, shape, self.generator)
        if kind == "mask":
            return torch.where(uniform < 0.3, self.choice([-math.inf, -1e4]), 0)
        values = kind * torch.randn(shape, generator=self.generator, dtype=torch.float64)
        if self.choice(range(4)) == 0:  # for ties
            values = (values * 2 / kind).round().clamp(-3, 3) * kind / 2
        if not self.is_special or self.choice([True, False, False]):
            return values
        limits = torch.finfo(dtype.storage)
        if self.choice([True, False, False, False]):
            return self.choice([values + 300, values * 60, values * limits.tiny]).clamp(limits.min, limits.max)
        specials = [math.nan, math.inf, -math.inf, -0.0, 0.0, limits.max, limits.min, limits.max**0.6, limits.tiny / 4]
        some = torch.tensor([self.choice(specials) for _ in range(3)], dtype=torch.float64)
        share = self.choice([0.5, 0.05, 2 / values.numel(), 2 / values.numel()])
        return torch.where(uniform < share, some[torch.randint(3, shape, generator=self.generator)], values)
