"""From a fused graph and the layouts of a call to buffers and kernels. A plan serves every size in its buckets."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from dnnc.ir.graph import Graph, Node
from dnnc.ir.groups import Group
from dnnc.lowering.names import distinct_names
from dnnc.lowering.region import Region, allocate
from dnnc.lowering.schedules import writes_in_place
from dnnc.lowering.target import Buckets, Buffer, Target
from dnnc.runtime.stages import Chooser, Launch, OwnKernels, Sizes, Stage, Stages


@dataclass(frozen=True)
class Plan:
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    stages: Sequence[Stage]

    @cached_property
    def launches(self) -> Sequence[Launch]:
        return [launch for stage in self.stages for launch in stage.launches]

    def can_replace(self, output: Buffer, source: Buffer) -> bool:
        """Whether the two may be the same memory: each element is last read by the thread that then writes it."""
        writing, reading = self._users[output][0], self._users.get(source, [-1])[-1]
        stage = self.stages[writing]
        return reading < writing or (reading == writing and writes_in_place(stage.region, stage.config, output, source))

    @cached_property
    def _users(self) -> Mapping[Buffer, list[int]]:
        users: dict[Buffer, list[int]] = {}
        for place, stage in enumerate(self.stages):
            for buffer in stage.region.buffers.values():
                users.setdefault(buffer, []).append(place)
        return users


class Planner:
    """Makes a graph's plans for one set of layouts."""

    def __init__(
        self,
        graph: Graph,
        groups: Sequence[Group],
        given: Mapping[Node, Buffer],
        target: Target,
        chooser: Chooser,
        own: OwnKernels,
    ) -> None:
        """`given` has a buffer for every input, and for each result that the caller brings."""
        self._graph, self._groups, self._target, self._buffers = graph, groups, target, dict(given)
        for output in graph.outputs:
            if output.node not in given and (output.order is not None or output.node.is_empty):
                self._buffers[output.node] = Buffer.dense(
                    output.name, output.node.dtype, output.node.shape, output.order
                )
        self._filled = [group for group in groups if not all(write.node.is_empty for write in group.writes)]
        self._names: Sequence[str] = []
        self._stages = Stages(chooser, own, len(self._filled) > 1)
        self._plans: dict[Hashable, Plan] = {}

    def plan(self, buckets: Buckets, sizes: Sizes, device: torch.device) -> Plan:
        if (key := tuple(buckets.ceilings.items())) not in self._plans:
            graph, buffers = self._graph, self._buffers
            allocate(self._groups, buffers, buckets, {output.node: output.name for output in graph.outputs})
            regions = [Region(graph.name, group, buffers, buckets, self._target) for group in self._filled]
            self._names = self._names or distinct_names(graph, regions)
            for region, name in zip(regions, self._names, strict=True):
                region.name = name
            stages = [stage for region in regions for stage in self._stages.of(region, sizes, device)]
            self._plans[key] = Plan(
                [buffers[x] for x in graph.inputs], [buffers[y.node] for y in graph.outputs], stages
            )
        return self._plans[key]
