"""The shapes of ResNet-50, whose strides lie in each stage's first 1x1 convolutions."""

from collections import Counter
from typing import NamedTuple

import torch

BATCH = 128


class Stage(NamedTuple):
    size: int
    width: int
    """The channels inside a bottleneck. Between bottlenecks there are four times as many."""
    blocks: int


class Convolution(NamedTuple):
    size: int
    inputs: int
    outputs: int
    kernel: int = 1
    stride: int = 1

    def __str__(self):
        stride = f", stride {self.stride}" if self.stride > 1 else ""
        return f"{self.inputs}x{self.size}x{self.size} to {self.outputs}, {self.kernel}x{self.kernel}{stride}"


STEM = Convolution(224, 3, 64, 7, 2)
STAGES = [Stage(56, 64, 3), Stage(28, 128, 4), Stage(14, 256, 6), Stage(7, 512, 3)]


def convolutions():
    """Each with the number of times that it occurs."""
    found, size, channels = [STEM], STAGES[0].size, STEM.outputs
    for stage in STAGES:
        found.append(Convolution(size, channels, 4 * stage.width, stride=size // stage.size))
        for _ in range(stage.blocks):
            found.append(Convolution(size, channels, stage.width, stride=size // stage.size))
            size, channels = stage.size, 4 * stage.width
            found += [Convolution(size, stage.width, stage.width, 3), Convolution(size, stage.width, channels)]
    return Counter(found)


def images(count, channels, size):
    """Normal values in f16 and NHWC."""
    return torch.randn(count, size, size, channels, dtype=torch.half, device="cuda").permute(0, 3, 1, 2)


def weights(outputs, inputs, kernel):
    """They keep the variance of their input."""
    return images(outputs, inputs, kernel).div_(inputs**0.5 * kernel)
