"""A graph that can be called. Plans are cached by layouts and size buckets, and calls by their exact tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from dnnc.ir.expr import Symbol
from dnnc.ir.graph import Graph, Node
from dnnc.lowering.target import Buckets, Buffer, Target
from dnnc.passes.contract import contract
from dnnc.passes.fuse import fuse
from dnnc.passes.garbage import collecting_later
from dnnc.passes.moments import merge_moments
from dnnc.passes.siblings import join_siblings
from dnnc.passes.simplify import simplify
from dnnc.runtime import transfer
from dnnc.runtime.buffers import describe
from dnnc.runtime.call import Call, Outs
from dnnc.runtime.devices import engine_device, target_of
from dnnc.runtime.plan import Plan, Planner
from dnnc.runtime.stages import Chooser, OwnKernels, Sizes

_META = torch.device("meta")


class Executable:
    @collecting_later()
    def __init__(self, graph: Graph) -> None:
        self.graph, groups = fuse(merge_moments(simplify(contract(graph))))
        self.groups = join_siblings(groups)
        self._batches = {symbol for group in self.groups for scan in group.scans for symbol in scan.batch_symbols}
        self._planners: dict[Hashable, Planner] = {}
        self._own_kernels: dict[Hashable, OwnKernels] = {}

    def prepare(
        self, tensors: Sequence[torch.Tensor], outs: Outs, sizes: Sizes, device: torch.device, choose: Chooser
    ) -> Call:
        """A call for any tensors with these shapes, strides, alignments and devices."""

        def local(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if tensor.device == device else transfer.empty_like(tensor, _META)

        all_sizes = dict(sizes)
        local_outs = [None if out is None else local(out) for out in outs]
        plan = self.plan(list(map(local, tensors)), local_outs, all_sizes, target_of(device), choose, device)
        homes = [engine_device(output.engine, device) for output in self.graph.outputs]
        is_local = all(home == device for home in homes) and all(tensor.device == device for tensor in tensors)
        return Call(plan, all_sizes, device, None if is_local else homes, bool(outs))

    def plan(
        self,
        tensors: Sequence[torch.Tensor],
        outs: Outs,
        sizes: dict[Symbol, int],
        target: Target,
        choose: Chooser,
        device: torch.device = _META,
    ) -> Plan:
        """Adds to `sizes` the strides that become kernel arguments."""
        graph = self.graph
        given: dict[Node, Buffer] = {
            x: describe(x.name, x, t, sizes) for x, t in zip(graph.inputs, tensors, strict=True)
        }
        for output, out in zip(graph.outputs, outs, strict=False):
            if out is not None:
                given[output.node] = describe(output.name, output.node, out, sizes)
        layouts = tuple((node, buffer.strides, buffer.aligned) for node, buffer in given.items())
        if (key := (layouts, target, choose)) not in self._planners:
            own = self._own_kernels.setdefault((target, choose), {})
            self._planners[key] = Planner(graph, self.groups, given, target, choose, own)
        return self._planners[key].plan(Buckets.of(sizes, self._batches), sizes, device)
