"""A group's kernels at the sizes of a call. Sizes that keep changing share kernels, so that few are compiled."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch

from dnnc.ir.expr import Symbol
from dnnc.lowering import kernel as ir
from dnnc.lowering import ranges
from dnnc.lowering.region import Region
from dnnc.lowering.schedules import Config, build, compromise, cut, parts
from dnnc.runtime.compiler import Kernel
from dnnc.verbose import log

Sizes: TypeAlias = Mapping[Symbol, int]
OwnKernels: TypeAlias = dict[Hashable, dict[Hashable, tuple[Kernel, ...]]]
"""By group and by sizes: those that were made for a single bucket."""

_MOST_OWN = 2
"""How many kernels of a group are made for single buckets, before further sizes share general ones."""


class Chooser(Hashable, Protocol):
    """Plans are kept for as long as the same one is passed."""

    def winner(self, region: Region, sizes: Sizes, device: torch.device) -> Config | None:
        """A config that was timed for just this region."""

    def guess(self, region: Region) -> Config: ...


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    nest: ir.Kernel


@dataclass(frozen=True)
class Stage:
    region: Region
    config: Config
    launches: Sequence[Launch]


class Stages:
    """For one graph's groups, with one set of buffers."""

    def __init__(self, chooser: Chooser, own: OwnKernels, is_a_chain: bool) -> None:
        self._chooser, self._own, self._is_a_chain = chooser, own, is_a_chain
        # A stack's layers are alike, and ranking configs is most of the work here.
        self._winners: dict[str, Config | None] = {}
        self._guesses: dict[Hashable, Config] = {}
        self._made: dict[Hashable, list[Stage]] = {}

    def of(self, region: Region, sizes: Sizes, device: torch.device) -> list[Stage]:
        """Several, if the region is cut."""
        if (key := (region.group, *region.ceilings.items())) not in self._made:
            self._made[key] = self._choose(region, sizes, device)
        return self._made[key]

    def _choose(self, region: Region, sizes: Sizes, device: torch.device) -> list[Stage]:
        if region.fingerprint not in self._winners:
            self._winners[region.fingerprint] = self._chooser.winner(region, sizes, device)
        if winner := self._winners[region.fingerprint]:
            return self._lower(region, winner, sizes, device)
        deciding = ranges.deciding_sizes(region)
        # Two scans that are run apart have new groups each time, so a group goes by what it writes.
        own = self._own.setdefault(tuple(region.group.writes), {}) if ranges.have_a_range(deciding) else {}
        if deciding not in own and len(set(own.values())) >= _MOST_OWN:
            return self._shared(region, sizes, device)
        if region.fingerprint not in self._guesses:
            self._guesses[region.fingerprint] = self._chooser.guess(region)
        stages = self._lower(region, self._guesses[region.fingerprint], sizes, device)
        own.setdefault(deciding, tuple(launch.kernel for stage in stages for launch in stage.launches))
        return stages

    def _shared(self, region: Region, sizes: Sizes, device: torch.device) -> list[Stage]:
        least, most = ranges.ends_of_range(region)
        if (ends := (least.fingerprint, ranges.axis_lengths(most))) not in self._guesses:
            self._guesses[ends] = compromise(least, most)
        if isinstance(config := self._guesses[ends], cut.Cut):
            return self._lower(region, config, sizes, device)
        if (key := ("shared", region.group, *most.ceilings.items())) not in self._made:
            sizes_text = ", ".join(f"{dim} <= {most.ceilings[dim]}" for dim in sorted(most.dims, key=str))
            log("general", f"@{region.name} for {sizes_text}: {config}")
            self._made[key] = self._lower(most, config, sizes, device)
        return self._made[key]

    def _lower(self, region: Region, config: Config, sizes: Sizes, device: torch.device) -> list[Stage]:
        if isinstance(config, cut.Cut):
            return [stage for part in parts(region, config) for stage in self._choose(part, sizes, device)]
        # In a chain, each launch overlaps the kernel before. A recurrence waits, to find every multiprocessor free.
        starts_early = self._is_a_chain and region.target.capability >= 90 and not region.recurrence
        return [Stage(region, config, lower(region, config, starts_early))]


def lower(region: Region, config: Config, starts_early: bool = False) -> list[Launch]:
    nests = (nest.started_early() if starts_early else nest for nest in build(region, config))
    return [Launch(Kernel.of(nest, config, region.target), nest) for nest in nests]
