"""Compiled graphs in torch autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch

from dnnc.api.arguments import as_inputs_of
from dnnc.api.calls import CallCache
from dnnc.errors import Error
from dnnc.ir.graph import Graph
from dnnc.passes.differentiate import Derivative
from dnnc.runtime.buffers import dim_order
from dnnc.runtime.call import Call
from dnnc.runtime.compiler import Kernel
from dnnc.runtime.executable import Executable
from dnnc.runtime.stages import Sizes
from dnnc.tuning import session

Tensors: TypeAlias = Sequence[torch.Tensor]
Orders: TypeAlias = tuple[tuple[int, ...], ...]


class Trainable:
    """A graph's two passes, for one choice of the inputs that need a gradient."""

    def __init__(self, graph: Graph, wanted: Sequence[int]) -> None:
        self.derivative = Derivative(graph, wanted)
        self.wanted, self.results = wanted, len(graph.outputs)
        self.without_gradient = [at for at in range(self.results) if at not in self.derivative.differentiable]
        self._backward: dict[Hashable, Executable] = {}

    @functools.cached_property
    def _forward(self) -> Executable:
        return Executable(self.derivative.forward)

    def _backward_for(self, seeded: tuple[int, ...], orders: Orders) -> Executable:
        if (seeded, orders) not in self._backward:
            self._backward[seeded, orders] = Executable(self.derivative.backward(seeded, orders))
        return self._backward[seeded, orders]

    def prepare(self, tensors: Tensors, sizes: Sizes, device: torch.device) -> Differentiated:
        orders = tuple(dim_order(tensors[position]) for position in self.wanted)
        calls: CallCache[Call] = CallCache()

        def backward(given: Tensors, seeded: tuple[int, ...]) -> Tensors:
            call, given = calls.find(seeded, given) or prepare_backward(given, seeded)
            return call.run(given)

        def prepare_backward(given: Tensors, seeded: tuple[int, ...]) -> tuple[Call, Tensors]:
            executable = self._backward_for(seeded, orders)
            given = as_inputs_of(executable.graph, given, sizes)
            return calls.find(seeded, given) or calls.add(
                seeded, given, (), executable.prepare(given, (), sizes, device, session.chooser)
            )

        forward = self._forward.prepare(tensors, (), sizes, device, session.chooser)
        return Differentiated(self, forward.run, backward, forward.kernels)


class Differentiated:
    """A call whose results join the autograd graph.

    `backward` takes the saved tensors and the cotangents, and the positions of the results that those belong to.
    """

    def __init__(
        self,
        trainable: Trainable,
        forward: Callable[[Tensors], Tensors],
        backward: Callable[[Tensors, tuple[int, ...]], Tensors],
        kernels: Sequence[Kernel] = (),
    ) -> None:
        self.trainable, self.forward, self.backward, self.kernels = trainable, forward, backward, list(kernels)

    def run(self, tensors: Tensors, outs: object = ()) -> Tensors:
        return _apply(self, *tensors)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Differentiated, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        trainable, produced = call.trainable, call.forward(tensors)
        ctx.call = call
        ctx.save_for_backward(*map([*tensors, *produced].__getitem__, trainable.derivative.saved))
        if trainable.without_gradient:
            ctx.mark_non_differentiable(*(produced[at] for at in trainable.without_gradient))
        ctx.set_materialize_grads(False)
        return tuple(produced[: trainable.results])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Error("dnnc has no second derivatives, so its backward pass cannot run with create_graph=True")
        call: Differentiated = ctx.call
        seeds = {position: x for position, x in enumerate(cotangents) if x is not None}
        gradients = call.backward([*ctx.saved_tensors, *seeds.values()], tuple(seeds))
        by_input = dict(zip(call.trainable.wanted, gradients, strict=True))
        return None, *map(by_input.get, range(len(ctx.needs_input_grad) - 1))


# The `apply` in Python only serves torch.func, which is refused, and costs as much as a launch.
_apply: Callable[..., Tensors] = super(torch.autograd.Function, _Function).apply
